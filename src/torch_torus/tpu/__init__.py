"""`torch.tpu`: what `torch.cuda` is to a GPU."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import torch

from torch_torus import _C
from torch_torus.tpu import _dynamic, _modes, amp, distributed, memory, random
from torch_torus.tpu._counters import reset_stats, stats
from torch_torus.tpu._devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    is_tf32_supported,
    set_device,
    synchronize,
)
from torch_torus.tpu._dynamic import mark_dynamic
from torch_torus.tpu._graphed import graphed
from torch_torus.tpu._loader import DeviceLoader
from torch_torus.tpu._modes import EagerMode, Precision, precision, set_eager_mode
from torch_torus.tpu._plan import plan
from torch_torus.tpu._properties import TpuVersion, get_device_name, get_device_properties
from torch_torus.tpu._report import report
from torch_torus.tpu._streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)
from torch_torus.tpu.distributed import topology_aware_mesh
from torch_torus.tpu.memory import (
    empty_cache,
    get_per_process_memory_fraction,
    ipc_collect,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_torus.tpu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)

__all__ = [
    "DeviceLoader",
    "EagerMode",
    "Event",
    "OutOfMemoryError",
    "Precision",
    "Stream",
    "StreamContext",
    "TpuVersion",
    "amp",
    "can_device_access_peer",
    "check_nans",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "distributed",
    "dynamic_shapes",
    "eager_mode",
    "empty_cache",
    "emulate_precision",
    "get_amp_supported_dtype",
    "get_device",
    "get_device_name",
    "get_device_properties",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "graphed",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
    "manual_seed",
    "manual_seed_all",
    "mark_dynamic",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "plan",
    "precision",
    "random",
    "report",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stats",
    "stream",
    "synchronize",
    "topology_aware_mesh",
]

OutOfMemoryError = torch.OutOfMemoryError

eager_mode: EagerMode
"""The current mode. It can be assigned, and applies to the whole process."""
check_nans: bool
"""Whether debug mode raises at the op that first makes a NaN. It can be assigned."""
emulate_precision: bool
"""Whether float32 products are rounded as on a TPU, whatever the platform. It can be assigned."""
dynamic_shapes: bool
"""Whether sizes that keep changing are padded without being marked. It can be assigned."""
default_generators: tuple[torch.Generator, ...]


# PyTorch calls these three by name. Nothing needs the chip before a tensor does, and even an
# optimizer on the CPU asks for the accelerator's stream, so `_lazy_init` must not open it.
def _lazy_init() -> None:
    pass


def _lazy_call(function: Callable[[], object], **_: object) -> None:
    function()


_is_in_bad_fork = _C.in_forked_child


def __getattr__(name: str) -> ModuleType:
    """These take time to import, and `pallas` needs JAX."""
    if name not in ("embedding", "ops", "pallas"):
        raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


class _Module(ModuleType):
    eager_mode = property(lambda _: _modes.get_mode(), lambda _, mode: _modes.set_mode(mode))
    check_nans = property(
        lambda _: _modes.get_check_nans(), lambda _, on: _modes.set_check_nans(on)
    )
    emulate_precision = property(
        lambda _: _modes.get_emulate_precision(), lambda _, on: _modes.set_emulate_precision(on)
    )
    dynamic_shapes = property(
        lambda _: _dynamic.get_dynamic_shapes(), lambda _, on: _dynamic.set_dynamic_shapes(on)
    )
    default_generators = property(lambda _: tuple(map(_C.default_generator, range(device_count()))))
    # Activation checkpointing replays dropout only for a device that has this set.
    _initialized = property(lambda _: is_initialized())


sys.modules[__name__].__class__ = _Module
