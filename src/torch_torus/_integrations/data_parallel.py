"""`nn.DataParallel` runs a module where it is, as it does on a machine with no GPU."""

import functools
from itertools import chain
from typing import Any

import torch
from torch import nn


def _device_of(module: nn.Module) -> torch.device | None:
    first = next(chain(module.parameters(), module.buffers()), None)
    return first.device if first is not None and first.device.type == "tpu" else None


def leave_modules_in_place() -> None:
    """It would move a module to the accelerator, and then take that for CUDA."""
    initialize = nn.DataParallel.__init__

    @functools.wraps(initialize)
    def in_place(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        available = torch._utils._get_available_device_type()  # type: ignore[no-untyped-call]
        if available != "tpu" and _device_of(module) is None:
            return initialize(self, module, *args, **kwargs)
        super(nn.DataParallel, self).__init__()
        self.module, self.device_ids = module, []
        return None

    nn.DataParallel.__init__ = in_place  # type: ignore[method-assign]


def move_inputs() -> None:
    """As on CUDA, inputs may be on the CPU."""
    from torch_torus.tpu._loader import map_batch  # `torch.tpu` imports this module.

    forward = nn.DataParallel.forward

    @functools.wraps(forward)
    def with_moved_inputs(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        if device := _device_of(self.module):
            inputs, kwargs = map_batch(
                lambda x: x.to(device) if hasattr(x, "to") else x, (inputs, kwargs)
            )
        return forward(self, *inputs, **kwargs)

    nn.DataParallel.forward = with_moved_inputs  # type: ignore[method-assign]
