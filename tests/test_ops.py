"""Every lowering against the CPU, on PyTorch's own samples. `--samples N` takes more of them."""

import functools
import itertools
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map


def cases():
    ops = {op.full_name: op for op in op_db}
    for line in Path(__file__).with_name("native_ops.txt").read_text().splitlines():
        only, _, names = line.partition("#")[0].rpartition(":")
        for name, dtype in itertools.product(
            names.split(), [only] if only else ["float32", "int64"]
        ):
            if getattr(torch, dtype) in ops[name].supported_dtypes("cpu"):
                yield pytest.param(ops[name], getattr(torch, dtype), id=f"{name}-{dtype}")


def move(value, device):
    """A copy with the same strides and offset, which `.to` would not keep."""
    if not isinstance(value, torch.Tensor):
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    copy = storage.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def evaluate(op, sample, device):
    """The op's results, their gradients, and the result of its in-place form."""
    arguments = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map(lambda value: move(value, device), arguments)
    outputs = [x for x in tree_leaves(op(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    results = {"outputs": outputs}

    inputs = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    if differentiable := [x for x in outputs if x.requires_grad]:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(x.shape, generator=generator).to(x) for x in differentiable]
        results["gradients"] = torch.autograd.grad(differentiable, inputs, seeds, allow_unused=True)

    if op.inplace_variant and outputs and isinstance(args[0], torch.Tensor):
        fits = (outputs[0].shape, outputs[0].dtype) == (args[0].shape, args[0].dtype)
        if fits and not sample.broadcasts_input:
            with torch.no_grad():
                results["in place"] = op.inplace_variant(args[0].clone(), *args[1:], **kwargs)
    return results


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_it_matches_the_cpu(op, dtype, request):
    with_gradients = dtype.is_floating_point and op.supports_autograd
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=with_gradients))
    chosen = random.Random(0).sample(
        samples, min(request.config.getoption("--samples"), len(samples))
    )
    # All are recorded before any is read, so that they share programs.
    pairs = [(evaluate(op, sample, "tpu"), evaluate(op, sample, "cpu")) for sample in chosen]
    for actual, expected in pairs:
        # A tenth of what PyTorch's own comparison of CUDA with the CPU allows.
        tolerances = {"rtol": 1e-4, "atol": 1e-4} if dtype.is_floating_point else {}
        torch.testing.assert_close(
            actual, expected, check_device=False, equal_nan=True, **tolerances
        )
    assert pairs and torch.tpu.stats()["fallbacks"] == {}


def images(device, *shape):
    return torch.randn(shape).to(device).requires_grad_()


# What OpInfo has no usable samples for: random ones, or ones that also reach a fallback.
LAYERS = {
    "group_norm": lambda d: (F.group_norm, images(d, 2, 6, 5), 3, images(d, 6), images(d, 6)),
    "large max_pool": lambda d: (F.max_pool2d, images(d, 2, 2, 13, 12), 6, 2, 1),
    "weighted logits": lambda d: (
        functools.partial(F.binary_cross_entropy_with_logits, pos_weight=torch.rand(4).to(d)),
        images(d, 3, 4),
        torch.rand(3, 4).to(d),
    ),
    "causal attention": lambda d: (
        functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        *(images(d, 2, heads, 5, 8) for heads in (4, 2, 2)),
    ),
    "mask": lambda d: (lambda x: x[x > 0] + x.masked_select(x > 0), images(d, 4, 5)),
    "index_fill": lambda d: (torch.index_fill, images(d, 4, 5), 1, torch.tensor([-1, 2]).to(d), 3),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_other_calls_match_the_cpu(layer):
    def program(device):
        function, *arguments = layer(device)
        output = function(*arguments)
        inputs = [x for x in arguments if getattr(x, "requires_grad", False)]
        return output, torch.autograd.grad(output, inputs, torch.randn(output.shape).to(device))

    assert_matches_cpu(program)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_layers_match_the_cpu(kind, bias):
    def program(device):
        layer = kind(3, 4, bias=bias).to(device)
        x = images(device, 3, 2, 3)
        output, state = layer(x)
        loss = output.square().sum() + sum(part.sum() for part in tree_leaves(state))
        return output, torch.autograd.grad(loss, [x, *layer.parameters()])

    assert_matches_cpu(program)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
def test_optimizers_match_the_cpu(name):
    def program(device):
        parameters = [images(device, *shape) for shape in [(3, 4), (4,), ()]]
        optimizer = getattr(torch.optim, name)(parameters, lr=0.1, weight_decay=0.01)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn(parameter.shape).to(device)
            optimizer.step()
        return parameters

    assert_matches_cpu(program)
