"""`scaled_dot_product_attention` is one op where it can be, with the CPU's values either way."""

import pytest
import torch
from support import assert_matches_cpu, count, exact_sizes
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def inputs(device, queries=5, keys=7, key_heads=2, dtype=torch.float32):
    shapes = (2, 4, queries, 8), (2, key_heads, keys, 8), (2, key_heads, keys, 8)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(output, tensors):
    seed = torch.randn(output.shape).to(output)
    return [output, *torch.autograd.grad(output, tensors, seed)]


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("mask_shape", [None, (5, 7), (2, 1, 5, 7), (1, 4, 5, 7), (2, 1, 1, 7)])
def test_grouped_heads_under_each_shape_of_mask(key_heads, mask_shape):
    def program(device):
        tensors = inputs(device, key_heads=key_heads)
        mask = torch.randn(mask_shape).to(device) if mask_shape else None
        causal = mask is None
        output = attention(*tensors, mask, is_causal=causal, scale=0.3, enable_gqa=True)
        return with_gradients(output, tensors)

    assert_matches_cpu(program, check_stride=True, **CLOSE)


@pytest.mark.parametrize("length", [512, 768, 1024])
def test_long_causal_attention_in_bands(length):
    def program(device):
        tensors = inputs(device, length, length)
        return with_gradients(attention(*tensors, is_causal=True, enable_gqa=True), tensors)

    with exact_sizes():
        assert_matches_cpu(program, check_stride=True, **CLOSE)


def test_a_row_that_is_masked_throughout_gives_zeros():
    def program(device):
        tensors, visible = inputs(device), torch.rand(5, 7) < 0.6
        visible[2] = False
        output = attention(*tensors, visible.to(device), enable_gqa=True)
        assert not output[:, :, 2].any()
        return with_gradients(output, tensors)

    assert_matches_cpu(program, **CLOSE)


def test_bfloat16_is_as_near_to_float64_as_the_cpu_is():
    def results(device, dtype):
        torch.manual_seed(0)
        drawn = inputs("cpu", 33, 33, dtype=torch.bfloat16)
        tensors = [x.detach().to(device, dtype).requires_grad_() for x in drawn]
        output = attention(*tensors, is_causal=True, enable_gqa=True)
        return [x.cpu().double() for x in (output, *torch.autograd.grad(output.sum(), tensors))]

    runs = ("tpu", torch.bfloat16), ("cpu", torch.bfloat16), ("cpu", torch.float64)
    for ours, theirs, exact in zip(*(results(*run) for run in runs), strict=True):
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_near_one_keeps_its_narrow_gradient(dtype):
    # The output rounds to the first value, so the gradient cannot be worked out from it.
    def gradient(device, dtype):
        query, key, value = (
            torch.tensor(rows, dtype=dtype).view(1, 1, -1, 1).to(device).requires_grad_()
            for rows in ([1], [9, 0], [8, 7])
        )
        return torch.autograd.grad(attention(query, key, value).sum(), query)[0].item()

    assert gradient("tpu", dtype) == pytest.approx(gradient("cpu", torch.float64), rel=0.1)


def test_it_is_one_op_each_way_and_saves_no_matrix_of_weights():
    tensors, seed = inputs("tpu", 64, 64), torch.randn(2, 4, 64, 8).to("tpu")
    saved = []
    with (
        torch.tpu.set_eager_mode("strict"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        before = count("launches")
        torch.autograd.grad(attention(*tensors, is_causal=True, enable_gqa=True), tensors, seed)
        assert count("launches") - before == 2
    assert max(x.numel() for x in saved) == seed.numel()


def test_second_derivatives():
    def program(device):
        tensors = inputs(device)
        # The CPU's own single op has none.
        with sdpa_kernel(SDPBackend.MATH if device == "cpu" else SDPBackend.FLASH_ATTENTION):
            output = attention(*tensors, is_causal=True, enable_gqa=True)
        first = torch.autograd.grad(output.square().sum(), tensors, create_graph=True)
        return [*first, *torch.autograd.grad(sum(x.square().sum() for x in first), tensors)]

    assert_matches_cpu(program, rtol=1e-3, atol=1e-4)


def test_function_transforms():
    def program(device):
        q, k, v = (x.detach() for x in inputs(device, key_heads=4))
        loss = torch.func.grad(lambda q: attention(q, k, v).square().sum())
        with sdpa_kernel([SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (device == "tpu")):
            tangent = torch.func.jvp(lambda q: attention(q, k, v), (q,), (q,))[1]
            return tangent, torch.func.vmap(loss)(torch.stack([q, -q]))

    assert_matches_cpu(program, **CLOSE)


def test_a_script_may_insist_on_a_kernel_of_cuda():
    def program(device):
        tensors = inputs(device, key_heads=4)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if device == "tpu" else SDPBackend.MATH):
            return with_gradients(attention(*tensors), tensors)

    assert_matches_cpu(program, **CLOSE)


@pytest.mark.usefixtures("poison")
def test_lengths_that_change():
    def program(device):
        results = []
        for length in (9, 11, 14, 10):
            tensors = inputs(device, length, length + 2)
            results += with_gradients(attention(*tensors, is_causal=True, enable_gqa=True), tensors)
        return results

    assert_matches_cpu(program, **CLOSE)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_under_checkpointing(dynamic):
    def block(*tensors):
        return attention(*tensors, is_causal=True, enable_gqa=True).sin()

    def checkpointed(*tensors):
        return checkpoint(block, *tensors, use_reentrant=False)

    def program(device):
        run = torch.compile(checkpointed, dynamic=dynamic) if device == "tpu" else block
        return [with_gradients(run(*t), t) for t in (inputs(device) for _ in range(3))]

    assert_matches_cpu(program, **CLOSE)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_with_a_learned_bias_and_a_mask_of_documents(compiled, fresh_compiler):
    length = 140  # More than one block, and no multiple of it.
    given = [torch.randn(2, heads, length, 8) for heads in (4, 2, 2)] + [torch.rand(4) / 8]

    def program(device):
        *qkv, slopes = leaves = [x.to(device, copy=True).requires_grad_() for x in given]
        position = torch.arange(length, device=device)
        document = position // 50

        def visible(batch, head, i, j):
            return (i >= j) & (document[i] == document[j]) & (i != 7)  # Row 7 sees nothing.

        if device == "cpu":  # It has no backward pass for flex_attention.
            i, j = position[:, None], position
            bias = torch.where(visible(0, 0, i, j), slopes[:, None, None] * (j - i), -torch.inf)
            out = torch.nn.functional.scaled_dot_product_attention(*qkv, bias, enable_gqa=True)
        else:
            out = (torch.compile(flex_attention) if compiled else flex_attention)(
                *qkv,
                score_mod=lambda score, batch, head, i, j: score + slopes[head] * (j - i),
                block_mask=create_block_mask(visible, None, None, length, length, device),
                enable_gqa=True,
            )
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    assert_matches_cpu(program, rtol=1e-4, atol=1e-4)
