"""Makes "xla" a name for the device, wherever PyTorch takes one."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from torch_torus import _C, tpu
from torch_torus.compat import _ranks
from torch_torus.tpu import _modes


def ours(value: Any) -> Any:
    is_xla = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "xla"
    return tpu.get_device() if is_xla else value


def _adapt_moves() -> None:
    # The dispatcher would copy a tensor that is on the device already.
    move = torch.Tensor.to

    @functools.wraps(move)
    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = ours(kwargs["device"])
        return move(self, *map(ours, args), **kwargs)

    torch.Tensor.to = to  # type: ignore[method-assign, assignment]
    torch.serialization.register_package(
        1,
        lambda _: None,
        lambda storage, place: storage.to(device=ours(place)) if place.startswith("xla") else None,  # type: ignore[union-attr]
    )


def _adapt_autocast() -> None:
    initialize = torch.autocast.__init__

    @functools.wraps(initialize)
    def for_our_device(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        initialize(self, "tpu" if device_type == "xla" else device_type, *args, **kwargs)

    torch.autocast.__init__ = for_our_device  # type: ignore[method-assign]


def _adapt_process_groups() -> None:
    initialize = dist.init_process_group

    @functools.wraps(initialize)
    def join(backend: Any = None, init_method: Any = None, *args: Any, **kwargs: Any) -> None:
        if backend != "xla" and init_method != "xla://":
            initialize(backend, init_method, *args, **kwargs)
        elif not dist.is_initialized():
            _ranks.join()

    dist.init_process_group = join


def install() -> None:
    # Libraries that found a torch_xla would leave their paths for "tpu", which are the better.
    os.environ.setdefault("USE_TORCH_XLA", "0")
    _C.answer_to_xla()
    _adapt_moves()
    _adapt_autocast()
    _adapt_process_groups()
    _C.set_precision_if_unset(tpu.Precision.DEFAULT.value)  # PyTorch/XLA makes one pass.
    if not os.environ.get("TORUS_EAGER_MODE"):
        _modes.set_mode("lazy")
