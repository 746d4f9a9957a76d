"""Memory statistics, as in `torch.cuda.memory`.

"Allocated" is the size of the live tensors' storages, whether or not they have been computed yet.
"Reserved" is that, or what the device's buffers take if it is more.
"""

import functools
from typing import Any

import torch
from torch.types import Device

from torch_torus import _C
from torch_torus._cache import readable
from torch_torus.tpu._devices import index_of

__all__ = [
    "empty_cache",
    "get_per_process_memory_fraction",
    "ipc_collect",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]


def memory_stats(device: Device = None) -> dict[str, Any]:
    """The keys of `torch.cuda.memory_stats`. Empty until the device is open."""
    return torch.accelerator.memory_stats(index_of(device))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *path, name = key.split(".")
        functools.reduce(lambda level, part: level.setdefault(part, {}), path, nested)[name] = value
    return nested


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


# The older names in `torch.cuda`.
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    return (
        f"tpu:{index_of(device)}: {readable(memory_allocated(device))} allocated "
        f"(peak {readable(max_memory_allocated(device))}), {readable(memory_reserved(device))} "
        f"reserved (peak {readable(max_memory_reserved(device))})"
    )


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes. Opens the device."""
    return torch.accelerator.get_memory_info(index_of(device))


def empty_cache() -> None:
    """Has nothing to do: a buffer goes back to the plugin as soon as it is unused."""


def ipc_collect() -> None:
    """Has nothing to do: tensors go to other processes by value."""


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Past this share of the device's memory, `torch.OutOfMemoryError` is raised."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"The fraction must be from 0 to 1, but is {fraction}")
    index = index_of(device)
    _C.set_memory_limit(index, round(fraction * _C.total_memory(index)))


def get_per_process_memory_fraction(device: Device = None) -> float:
    index = index_of(device)
    return _C.memory_limit(index) / _C.total_memory(index)
