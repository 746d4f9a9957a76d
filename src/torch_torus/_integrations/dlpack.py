"""DLPack, for which PyTorch's Python code has a fixed list of devices."""

import functools
import weakref
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType


def know_the_device() -> None:
    tensor: Any = torch.Tensor
    core: Any = torch._C
    device_of, export, load = tensor.__dlpack_device__, tensor.__dlpack__, core._from_dlpack
    # A capsule has only an address, and on the device there is no memory behind one.
    storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(device_of)
    def with_ours(self: torch.Tensor) -> Any:
        is_ours = self.device.type == "tpu"
        return (DLDeviceType.kDLExtDev, self.device.index) if is_ours else device_of(self)

    @functools.wraps(export)
    def noting_the_storage(self: torch.Tensor, **options: Any) -> Any:
        capsule = export(self, **options)
        if self.device.type == "tpu" and self.numel() > 0:
            storages[self.data_ptr()] = self.untyped_storage()
        return capsule

    @functools.wraps(load)
    def as_a_view(capsule: Any) -> Any:
        loaded = load(capsule)
        if loaded.device.type != "tpu":
            return loaded
        if loaded.numel() == 0:
            return torch.empty(loaded.shape, dtype=loaded.dtype, device=loaded.device)
        if (storage := storages.get(loaded.data_ptr())) is None:
            return loaded
        offset = (loaded.data_ptr() - storage.data_ptr()) // loaded.itemsize
        view = torch.empty(0, dtype=loaded.dtype, device=loaded.device)
        return view.set_(storage, offset, loaded.shape, loaded.stride())

    tensor.__dlpack_device__, tensor.__dlpack__ = with_ours, noting_the_storage
    core._from_dlpack = as_a_view
