"""Autocast's default dtype on each thread, and its rules for torchvision's ops."""

import functools
import threading
from typing import Any

import torch

_this_thread = threading.local()
_VISION_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1


def _prepare_this_thread() -> None:
    # Autograd's threads are lent the caller's state, which must stay as it is.
    if not hasattr(_this_thread, "is_prepared") and not torch.is_autocast_enabled("tpu"):
        _this_thread.is_prepared = True
        torch.set_autocast_dtype("tpu", torch.bfloat16)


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


def _is_narrow(argument: object) -> bool:
    return isinstance(argument, torch.Tensor) and argument.dtype in (torch.bfloat16, torch.float16)


def _in_float32(op: Any, first: torch.Tensor, *others: Any) -> Any:
    def narrowed(result: torch.Tensor) -> torch.Tensor:
        return result.to(first.dtype) if result.is_floating_point() else result

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        results = op(*(each.float() if _is_narrow(each) else each for each in (first, *others)))
        return tuple(map(narrowed, results)) if isinstance(results, tuple) else narrowed(results)


def widen_vision_ops(torchvision: Any) -> None:
    """torchvision has these rules for a fixed list of devices."""
    library: Any = torch.library.Library("torchvision", "IMPL")  # type: ignore[no-untyped-call]
    torchvision._torus_autocast = library  # The kernels last as long as their library.
    for name in _VISION_OPS:
        if op := getattr(torch.ops.torchvision, name, None):  # Its extension may not have loaded.
            library.impl(name, functools.partial(_in_float32, op.default), _AUTOCAST.name)
