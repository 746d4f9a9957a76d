"""`.cuda()`, the types such as `torch.cuda.FloatTensor`, and tensors that were saved from a GPU."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from torch_torus import _C, tpu
from torch_torus.tpu._devices import index_of

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def cuda(
    self: Tensor,
    device: Device = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    if device is None and self.device.type == "tpu":
        return self.to(memory_format=memory_format)
    place = torch.device("tpu", index_of(device))
    return self.to(place, non_blocking=non_blocking, memory_format=memory_format)


class _TensorType(type):
    of_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Device = None, **kwargs: Any) -> Tensor:
        if len(args) == 1 and isinstance(args[0], Tensor):
            return cuda(args[0].to(cls.dtype), device)
        return cuda(cls.of_cpu(*args, **kwargs), device)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and x.device.type == "tpu" and x.dtype == cls.dtype


def _add_tensor_types() -> None:
    for name in (f"{kind}Tensor" for kind in _KINDS):
        of_cpu = getattr(torch, name)
        facts = {"of_cpu": of_cpu, "dtype": of_cpu.dtype, "is_cuda": True, "is_sparse": False}
        setattr(torch.cuda, name, _TensorType(name, (), facts | {"__module__": "torch.cuda"}))


def _tensor_type(given: object) -> _TensorType | None:
    if isinstance(given, str) and given.startswith("torch.cuda."):
        given = getattr(torch.cuda, given.removeprefix("torch.cuda."), None)
    return given if isinstance(given, _TensorType) else None


def _accept_tensor_types() -> None:
    convert, set_default = Tensor.type, torch.set_default_tensor_type
    default_kind: _TensorType | None = None

    @functools.wraps(convert)
    def converted(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kind := _tensor_type(dtype):
            return cuda(self.to(kind.dtype))
        result = convert(self, dtype, *args, **kwargs)
        if dtype is None and _C.module_sees_cuda(sys._getframe(1).f_globals.get("__name__", "")):
            return result.replace("torch.tpu.", "torch.cuda.")
        return result

    @functools.wraps(set_default)
    def as_default(t: Any, /) -> None:
        nonlocal default_kind
        kind = _tensor_type(t)
        set_default(kind.of_cpu if kind else t)
        if kind or default_kind:
            torch.set_default_device("tpu" if kind else None)
        default_kind = kind

    Tensor.type = converted  # type: ignore[method-assign, assignment]
    torch.set_default_tensor_type = as_default


def _restore(storage: Any, location: str) -> Any:
    name, _, index = location.partition(":")
    if name != "cuda":
        return None
    is_here = index.isdecimal() and int(index) < tpu.device_count()
    return storage.to(device=torch.device(location) if is_here else tpu.get_device())


def install() -> None:
    Tensor.cuda = functools.wraps(Tensor.cuda)(cuda)  # type: ignore[method-assign, assignment]
    packed: Any = torch.nn.utils.rnn.PackedSequence
    packed.is_cuda = property(lambda self: self.data.device.type == "tpu")
    _add_tensor_types()
    _accept_tensor_types()
    torch.serialization.register_package(2, lambda _: None, _restore)
