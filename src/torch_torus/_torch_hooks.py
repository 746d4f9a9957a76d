"""The places in PyTorch's Python code that need to know of us, once the device is in use."""

import atexit
import sys
from typing import Any

import torch
from torch import _tensor_str, serialization
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_torus import _C

_LAZY = 3


def _confirm_before_step(*_: object) -> None:
    # An optimizer also counts its steps on the host, which no program could take back.
    if not torch.compiler.is_compiling() and _C.mode() != _LAZY:
        _C.confirm()


def _cut_after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # The update starts at once, and its programs are the same whether or not a read follows.
    if not torch.compiler.is_compiling() and _C.mode() != _LAZY:
        first = [each.device for group in optimizer.param_groups for each in group["params"][:1]]
        for index in {device.index for device in first if device.type == "tpu"}:
            _C.flush(index)


def _confirm_before_saving() -> None:
    # This is `torch.save`'s last step before it truncates the file.
    check_file = serialization._check_save_filelike

    def check_device_too(file: Any) -> None:
        check_file(file)  # type: ignore[no-untyped-call]
        _C.confirm()

    serialization._check_save_filelike = check_device_too


def _report_unread_errors() -> None:
    if not hasattr(sys, "last_value"):  # Otherwise a traceback is ending the process already.
        for message in _C.unreported_errors():
            print(f"Torus: an op failed, and nothing read its result: {message}", file=sys.stderr)


def _print_from_the_host() -> None:
    # Formatting runs dozens of ops whose shapes depend on the data, and each would compile.
    format_values = _tensor_str._tensor_str

    def format_on_host(tensor: torch.Tensor, indent: int) -> str:
        on_host = tensor.cpu() if tensor.device.type == "tpu" else tensor
        return str(format_values(on_host, indent))  # type: ignore[no-untyped-call]

    _tensor_str._tensor_str = format_on_host


def install() -> None:
    atexit.register(_report_unread_errors)
    _confirm_before_saving()
    register_optimizer_step_pre_hook(_confirm_before_step)
    register_optimizer_step_post_hook(_cut_after_step)
    _print_from_the_host()
