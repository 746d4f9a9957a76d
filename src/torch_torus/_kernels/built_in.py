"""The shapes and the gradients of our own ops, whose lowerings are in C++."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd, register_fake

torus = torch.ops.torus


@register_fake("torus::ragged_dot")  # type: ignore[untyped-decorator]
def _ragged_dot(lhs: Tensor, rhs: Tensor, ends: Tensor) -> Tensor:
    return lhs.new_empty(lhs.shape[0], rhs.shape[2])


@register_fake("torus::ragged_dot_weight_grad")  # type: ignore[untyped-decorator]
def _ragged_dot_weight_grad(lhs: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    return lhs.new_empty(ends.shape[0], lhs.shape[1], grad.shape[1])


@register_fake("torus::windowed_attention")  # type: ignore[untyped-decorator]
def _attention(tensors: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    query = tensors[0]
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=wide)


@register_fake("torus::windowed_attention_backward")  # type: ignore[untyped-decorator]
def _attention_backward(
    grad: Tensor, output: Tensor, log_total: Tensor, tensors: list[Tensor], *_: object
) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in tensors[:3])


@register_fake("torus::paged_attention")  # type: ignore[untyped-decorator]
@register_fake("torus::top_k_top_p")  # type: ignore[untyped-decorator]
def _like_the_first(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _of_ragged_dot(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    lhs, rhs, ends = ctx.saved_tensors
    return torus.ragged_dot(grad, rhs.mT, ends), torus.ragged_dot_weight_grad(lhs, grad, ends), None


def _of_weight_grad(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    lhs, rows, ends = ctx.saved_tensors
    return torus.ragged_dot(rows, grad.mT, ends), torus.ragged_dot(lhs, grad, ends), None


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, *ctx.settings = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *tensors)


@torch.autograd.function.once_differentiable
def _attention_gradients(ctx: Any, grad: Tensor) -> Any:
    output, log_total, *tensors = ctx.saved_tensors
    grads = torus.windowed_attention_backward(grad, output, log_total, tensors, *ctx.settings)
    return *grads, *[None] * (len(tensors) - 3)


def _of_attention(ctx: Any, grad: Tensor, _: object) -> tuple[Any, ...]:
    return list(_attention_gradients(ctx, grad)), None, None, None


register_autograd("torus::ragged_dot", _of_ragged_dot, setup_context=_save_inputs)
register_autograd("torus::ragged_dot_weight_grad", _of_weight_grad, setup_context=_save_inputs)
register_autograd("torus::windowed_attention", _of_attention, setup_context=_save_attention)
