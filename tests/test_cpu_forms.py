"""Large reductions, products and convolutions have other forms for XLA's CPU compiler."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu, exact_sizes, run_python

REDUCTIONS = [
    ((3, 50257), (1,)),  # Long rows, with a large divisor.
    ((2, 4099), (1,)),  # With none.
    ((5000, 1, 1), (0, 2)),
    ((768, 5), (0,)),
    ((211, 3), (0,)),
    ((16, 3, 19, 23), (0, 2, 3)),
    ((2, 3, 2, 37, 41), (0, 2, 3, 4)),
    ((7, 67, 2, 5), (0, 1)),
    ((131, 127), (0, 1)),
]


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS)
def test_a_reduction_in_stages_takes_each_element_once(shape, axes):
    def program(device):
        whole = torch.randint(-99, 100, shape).to(device)
        below_zero = whole.float() - 100
        return whole.sum(axes), below_zero.sum(axes), below_zero.amax(axes), (whole > -99).all(axes)

    with exact_sizes():
        assert_matches_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "axis"), [((20_000_003,), 0), ((3_000_000, 4), 0)])
def test_a_long_sum_keeps_its_digits(shape, axis):
    x = torch.rand(shape) + 1
    expected = x.double().sum(axis).float()
    torch.testing.assert_close(x.to("tpu").sum(axis).cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("place", [0, 2047, 4098])
def test_a_long_maximum_keeps_a_nan(place):
    x = torch.rand(4099)
    x[place] = math.nan
    assert x.to("tpu").max().isnan().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize(("rows", "width"), [(1, 4096), (1, 130), (2, 130), (16, 130), (64, 130)])
def test_a_linear_layer_on_few_rows(rows, width, dtype):
    def program(device):
        x, weight, bias = (
            torch.randint(-2, 3, shape).to(device, dtype)
            for shape in ((rows, width), (300, width), (300,))
        )
        first = F.linear(x, weight, bias).cpu()
        return first, F.linear(x, weight.neg_())

    with exact_sizes():
        assert_matches_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_convolution_sums_in_float32(dtype):
    def results(device, dtype):
        torch.manual_seed(0)
        x, kernel = (
            torch.randint(3, shape).to(device, dtype).requires_grad_()
            for shape in ((2, 128, 17, 17), (4, 128, 3, 3))
        )
        y = F.conv2d(x, kernel, stride=2, padding=1)
        return [y, *torch.autograd.grad(y, (x, kernel), torch.randint(3, y.shape).to(y))]

    expected = [each.to(dtype) for each in results("cpu", torch.float32)]
    torch.testing.assert_close(results("tpu", dtype), expected, check_device=False, rtol=0, atol=0)


def compiled_text(script, folder):
    run_python(
        script, TORUS_CACHE_SIZE="0", TORUS_PLATFORM="cpu", XLA_FLAGS=f"--xla_dump_to={folder}"
    )
    return "".join(path.read_text() for path in folder.glob("*after_optimizations.txt"))


def test_a_linear_layer_on_few_rows_makes_no_copy_of_its_weights(tmp_path):
    text = compiled_text(
        """
        import torch
        torch.tpu.dynamic_shapes = False
        for dtype in (torch.float32, torch.bfloat16):
            for rows, width in (1, 4095), (1, 4096), (2, 576), (16, 4096):
                x, weight = (torch.ones(n, width, dtype=dtype).to("tpu") for n in (rows, 300))
                assert torch.nn.functional.linear(x, weight)[0, 0].item() >= width
        """,
        tmp_path,
    )
    entries = "".join(re.findall(r"^ENTRY .*?^}", text, re.MULTILINE | re.DOTALL))
    large = re.findall(r"= \w+\[(?:300,\d{3,}|\d{3,},300)\]\S* ([\w-]+)", entries)
    assert set(large) - {"bitcast", "opt-barrier"} == {"parameter"}


def test_what_leads_to_a_single_row_is_not_worked_out_again_for_each_result(tmp_path):
    text = compiled_text(
        """
        import torch
        for dtype in (torch.float32, torch.bfloat16):
            x, weight = (torch.ones(n, 576, dtype=dtype).to("tpu") for n in (1, 300))
            assert torch.nn.functional.linear(x * 3 - 2, weight)[0, 0].item() == 576
        """,
        tmp_path,
    )
    kernels = re.findall(r"^%fused.*?^}", text, re.MULTILINE | re.DOTALL)
    with_weights = [kernel for kernel in kernels if "[300,576]" in kernel]
    assert len(with_weights) == 2
    assert not any(re.search(r"\[1,576\]\S* multiply", kernel) for kernel in with_weights)


def test_a_step_over_a_pool_of_pages_never_copies_it(tmp_path):
    text = compiled_text(
        """
        import torch
        torch.set_grad_enabled(False)
        pool = torch.ones(777, 16, 32).bfloat16().to("tpu")
        table, lengths = torch.ones(1, 4).int().to("tpu"), torch.tensor([40]).int().to("tpu")

        def step(query, places, starts):
            pool[places, places] = query.flatten(1)
            return [torch.tpu.ops.paged_attention(query, pool, table, lengths, starts)]

        graphed = torch.tpu.graphed(step, [pool, table, lengths])
        for rows in 1, 1, 1, 12:
            starts = torch.tensor([0, rows]).int()
            given = torch.ones(rows, 4, 8).bfloat16(), torch.arange(rows), starts
            assert graphed(*(each.to("tpu") for each in given))[0].cpu().eq(1).all()
        """,
        tmp_path,
    )
    makers = set(re.findall(r"= \w+\[777,\S* ([\w-]+)", text))
    assert "copy" not in makers and "convert" not in makers and "scatter" in makers
    assert text.count("may-alias") == 2


def test_writing_rows_of_bfloat16_widens_nothing_else(tmp_path):
    text = compiled_text(
        """
        import torch
        table, rows = torch.ones(5000, 64).bfloat16().to("tpu"), torch.tensor([3, 900]).to("tpu")
        new = torch.full((2, 64), 2.0).bfloat16().to("tpu")
        table[rows] = new
        table[5:7] = new
        table.index_add_(0, rows, new)
        assert table.cpu()[[2, 3, 5, 900], 0].tolist() == [1, 4, 2, 4]
        """,
        tmp_path,
    )
    assert set(re.findall(r"(\w+)\[5000,64\]", text)) == {"bf16"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_few_rows_of_a_narrow_tensor_add_up_in_float32(dtype):
    def results(device, dtype):
        torch.manual_seed(0)
        table = torch.randint(200, (3000, 8, 4)).to(device, dtype)
        rows, columns = torch.randint(3, (2, 20, 10)).to(device)
        ones = torch.ones(200, 8, 4).to(table) / 16
        return [
            table.index_add(0, rows.flatten() * 999, ones),
            table.index_put((-rows, columns), ones[0, 0], accumulate=True),
        ]

    expected = [each.to(dtype) for each in results("cpu", torch.float32)]
    torch.testing.assert_close(results("tpu", dtype), expected, check_device=False, rtol=0, atol=0)
