"""`nn.TransformerEncoder` in inference, with the results of its nested tensors and without them."""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn


def _would_nest(encoder: Any, source: Tensor) -> bool:
    """PyTorch's conditions, but for the mask's values, which only the device knows."""
    first = encoder.layers[0]
    if (
        source.device.type != "tpu"
        or not torch.backends.mha.get_fastpath_enabled()
        or not getattr(encoder, "use_nested_tensor", False)
        or first.training
        or source.dim() != 3
        or source.is_nested
        or (getattr(encoder, "mask_check", True) and torch.compiler.is_compiling())
    ):
        return False
    tensors = source, *first.parameters()
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not needs_grad and not torch.overrides.has_torch_function(tensors)


def _encode(encoder: Any, x: Tensor, padding: Tensor, is_causal: bool) -> Tensor:
    if padding.dtype != torch.bool and not padding.is_floating_point():
        raise AssertionError("only bool and floating types of src_key_padding_mask are supported")
    # A nested tensor would take all padding to be on the right, and come back with zeros there.
    hidden = padding.bool()
    dropped = torch.arange(x.shape[1], device=x.device) >= (~hidden).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        dropped = dropped & (dropped == hidden).all()
    else:
        padding = dropped
    for layer in encoder.layers:
        x = layer(x, src_mask=None, is_causal=is_causal, src_key_padding_mask=padding)
    x = x.masked_fill(dropped.unsqueeze(2), 0)
    return x if encoder.norm is None else encoder.norm(x)


def do_without_nested_tensors() -> None:
    original, would_nest, encode = nn.TransformerEncoder.forward, _would_nest, _encode

    def forward(
        self: Any,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if padding is not None and mask is None and would_nest(self, src):
            return encode(self, src, padding, bool(is_causal))
        return original(self, src, mask, padding, is_causal)

    # TorchScript compiles the original's source, and looks its names up in the wrapper's globals.
    wrapper = FunctionType(
        forward.__code__, original.__globals__, None, forward.__defaults__, forward.__closure__
    )
    nn.TransformerEncoder.forward = functools.wraps(original)(wrapper)  # type: ignore[method-assign]
