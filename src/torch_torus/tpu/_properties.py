"""What kind of device this is."""

import enum
from dataclasses import dataclass

from torch.types import Device

from torch_torus import _C, _platforms
from torch_torus._chips import PERFORMANCE, SPECIFICATIONS, Specification
from torch_torus.tpu._devices import index_of


class TpuVersion(enum.Enum):
    V4 = "v4"
    V5E = "v5e"
    V5P = "v5p"
    V6E = "v6e"
    V7 = "v7"
    V8I = "v8i"
    V8T = "v8t"


@dataclass(frozen=True)
class DeviceProperties:
    """Where no TPU is in use, `version` is None and the rates and core counts are 0."""

    name: str
    version: TpuVersion | None
    total_memory: int
    """What programs can use, which is less than the chip's HBM."""
    devices_per_chip: int
    hbm_bytes_per_chip: int
    bf16_flops_per_chip: float
    sparse_cores_per_device: int
    sparse_core_simd_width: int

    @property
    def hbm_bytes_per_device(self) -> int:
        return self.hbm_bytes_per_chip // self.devices_per_chip

    @property
    def bf16_flops_per_device(self) -> float:
        return self.bf16_flops_per_chip / self.devices_per_chip


def get_device_properties(device: Device = None) -> DeviceProperties:
    """Opens the device."""
    index = index_of(device)
    name, memory = get_device_name(index), _C.total_memory(index)
    if generation := _platforms.generation():
        if _platforms.rehearsed_generation:
            memory = PERFORMANCE[generation].usable_bytes_per_device
        return DeviceProperties(name, TpuVersion(generation), memory, *SPECIFICATIONS[generation])
    return DeviceProperties(name, None, memory, *Specification(1, memory, 0.0, 0, 0))


def get_device_name(device: Device = None) -> str:
    """Such as "TPU v6e", or "XLA cpu" where there is none."""
    index = index_of(device)
    generation = _platforms.generation()
    return f"TPU {generation}" if generation else f"XLA {_C.device_kind(index)}"
