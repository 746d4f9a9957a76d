"""Autocast's default dtype on each thread."""

import functools
import threading
from typing import Any

import torch

_this_thread = threading.local()
_default = torch.bfloat16


def _prepare_this_thread() -> None:
    # Autograd's threads are lent the caller's state, which must stay as it is.
    if not hasattr(_this_thread, "is_prepared") and not torch.is_autocast_enabled("tpu"):
        _this_thread.is_prepared = True
        torch.set_autocast_dtype("tpu", _default)


def default_to(dtype: torch.dtype) -> None:
    """For this thread, and those that are yet to start."""
    global _default
    _default = dtype
    torch.set_autocast_dtype("tpu", dtype)


def default_to_bfloat16() -> None:
    """PyTorch keeps the default for each thread, and starts it at float16 for a device like ours.

    Neither hook stays on the stack, where it would show in tracebacks and take others' warnings.
    """
    thread: Any = threading.Thread
    set_native_id = thread._set_native_id

    @functools.wraps(set_native_id)
    def at_start(self: threading.Thread) -> None:
        set_native_id(self)
        _prepare_this_thread()

    # For a thread that was running before `import torch`, or that Python did not start.
    @functools.wraps(torch.autocast.__init__)  # Dynamo reads the signature.
    def new(cls: type, *_: object, **__: object) -> object:
        _prepare_this_thread()
        return object.__new__(cls)

    thread._set_native_id = at_start
    torch.autocast.__new__ = staticmethod(new)  # type: ignore[assignment]
    _prepare_this_thread()
