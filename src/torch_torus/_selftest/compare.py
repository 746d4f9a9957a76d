"""What every check is made of."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from torch_torus import tpu

Check = Callable[[], str]
"""It returns what it found, or raises."""


class NotRunError(Exception):
    """The check needs something that this machine lacks."""


def require_close(actual: Any, expected: Any, tolerance: float) -> str:
    """Each tensor's error is taken against its largest finite number. Integers must be equal."""
    worst = 0.0
    for got, wanted in zip(*map(_pytree.tree_leaves, (actual, expected)), strict=True):
        is_inexact = wanted.is_floating_point() or wanted.is_complex()
        scale = wanted.abs().nan_to_num(0, 0).max().item() if is_inexact else 0
        ours = got.detach().cpu()
        torch.testing.assert_close(ours, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
        if scale:
            worst = max(worst, (ours - wanted).abs().nan_to_num(0).max().item() / scale)
    fallbacks = ", ".join(tpu.stats()["fallbacks"])
    return f"off by {worst:.1e}" + (f"; {fallbacks} ran on the CPU" if fallbacks else "")


def with_gradients(function: Callable[..., Any], inputs: list[torch.Tensor], device: str) -> Any:
    """Its results, and the gradients of its floating-point inputs."""
    given = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
    results = _pytree.tree_leaves(function(*given))
    differentiable = [y for y in results if y.requires_grad]
    weights = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in differentiable]
    torch.autograd.backward(differentiable, weights)
    return [y.detach() for y in results], [x.grad for x in given if x.grad is not None]


def against_cpu(
    function: Callable[..., Any],
    inputs: list[torch.Tensor],
    tolerance: float = 1e-3,
    on_cpu: Callable[..., Any] | None = None,
) -> str:
    expected = with_gradients(on_cpu or function, inputs, "cpu")
    return require_close(with_gradients(function, inputs, "tpu"), expected, tolerance)
