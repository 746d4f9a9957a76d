"""Choosing a device."""

import torch
from torch.types import Device

from torch_torus import _C, _runtime


def index_of(device: Device) -> int:
    """The index that `device` names, or the current one if it names none."""
    if isinstance(device, str | torch.device):
        parsed = torch.device(device)
        if parsed.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {device}")
        device = parsed.index
    if device is None:
        return current_device()
    if not isinstance(device, int):
        raise TypeError(f"Expected a device or an index, but got: {device!r}")
    if not 0 <= device < device_count():
        raise RuntimeError(f"There is no device tpu:{device}: this process has {device_count()}.")
    return device


def is_available() -> bool:
    """Always true, since XLA's CPU plugin stands in where there is no TPU."""
    return True


def device_count() -> int:
    """A process drives one device. Under `torchrun`, each local rank is a name for it."""
    return _C.device_count()


def init() -> None:
    """Opens the device now, and not at its first tensor."""
    if _C.in_forked_child():
        raise RuntimeError("Cannot use the TPU in a forked subprocess of a process that opened it.")
    _runtime.open_runtime()


def is_initialized() -> bool:
    """Whether this process has opened the device."""
    return _C.is_open()


def current_device() -> int:
    return torch.accelerator.current_device_index()


def get_device() -> torch.device:
    """The current device, for `.to()` and `device=`."""
    return torch.device("tpu", current_device())


def set_device(device: Device) -> None:
    """Makes `device` this thread's current one. A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        torch.accelerator.set_device_index(index_of(device))


def synchronize(device: Device = None) -> None:
    """Waits for all work on the device, and raises any error that it has met."""
    torch.accelerator.synchronize(index_of(device))


class device:
    """A context in which `device` is the current one. None or a negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        unchanged = device is None or (isinstance(device, int) and device < 0)
        self.idx = -1 if unchanged else index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """A context in which the device of a tensor or storage, if it is a TPU, is the current one."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else None)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_tf32_supported() -> bool:
    """PyTorch's switch for it chooses three bfloat16 passes, which are more exact."""
    return True


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    """Never: no op reads the memory of another device."""
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
