"""The GPUs that a script is shown. Each index names the one device of its process."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.types import Device

from torch_torus import _C, _platforms, _settings, tpu
from torch_torus.compat._cuda import notices
from torch_torus.tpu._devices import index_of
from torch_torus.tpu._properties import DeviceProperties


@dataclasses.dataclass(frozen=True)
class _Properties(DeviceProperties):
    """Scripts ask for 8.0 before they use bfloat16 and TF32, and for more before float8."""

    major: int = 8
    minor: int = 0
    multi_processor_count: int = 1
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    # Libraries take these for unknown, and then do not tune for a GPU.
    clock_rate: int = 0
    memory_clock_rate: int = 0
    memory_bus_width: int = 0
    L2_cache_size: int = 0


def get_device_properties(device: Device = None) -> _Properties:
    return _Properties(**vars(tpu.get_device_properties(device)))


def get_device_capability(device: Device = None) -> tuple[int, int]:
    index_of(device)
    return _Properties.major, _Properties.minor


class Runtime:
    """What scripts ask of `torch.cuda.cudart()`."""

    def cudaProfilerStart(self) -> int:
        return 0

    cudaProfilerStop = cudaProfilerStart


_chips_on_host = functools.cache(_platforms.devices_on_host)


def _has_one_device() -> bool:
    return _settings.device_count() == 1


def _offer(count: int, own: int) -> None:
    _C.set_devices(count, own)
    torch.cuda.default_generators = tpu.default_generators  # type: ignore[assignment]


def set_device(device: Device) -> None:
    """Before the device is opened, this is how a worker says which chip it takes."""
    is_free = _has_one_device() and not _C.is_open() and "LOCAL_RANK" not in os.environ
    if is_free and not (isinstance(device, int) and device < 0):
        _offer(tpu.device_count(), index_of(device))
    tpu.set_device(device)


def exchange_device(index: int) -> int:
    previous = tpu.current_device()
    tpu.set_device(index)
    return previous if index >= 0 else -1


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """A checkpoint may be from a machine with more GPUs."""
    tpu.set_rng_state_all(list(new_states)[: tpu.device_count()])


def _offer_visible_devices() -> None:
    if not _has_one_device() or os.environ.get("LOCAL_WORLD_SIZE"):
        return
    named = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each.strip()]
    most = _chips_on_host() if _platforms.is_tpu() else _settings.MAX_CPU_DEVICES
    _offer(max(min(len(named), most), tpu.device_count()), tpu.current_device())


def _as_worker(function: Callable[..., object], count: int, index: int, *args: Any) -> None:
    notices.speaks_for_the_job = index == 0
    if _has_one_device() and not _C.is_open() and count <= _settings.MAX_CPU_DEVICES:
        _offer(max(count, tpu.device_count()), index)
    function(index, *args)


def _number_spawned_workers() -> None:
    spawning: Any = sys.modules["torch.multiprocessing.spawn"]
    start = spawning.start_processes

    @functools.wraps(start)
    def numbered(fn: Any, args: Any = (), nprocs: int = 1, *others: Any, **options: Any) -> Any:
        return start(functools.partial(_as_worker, fn, nprocs), args, nprocs, *others, **options)

    for module in spawning, torch.multiprocessing:
        vars(module).update(start_processes=numbered)


def _keep_data_parallel_to_one_device() -> None:
    initialize = nn.DataParallel.__init__

    @functools.wraps(initialize)
    def on_one(
        self: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # Code that counts on a result from each device would scale its loss wrongly.
        if len(range(tpu.device_count()) if device_ids is None else device_ids) > 1:
            raise notices.refusal(
                "Each further device of nn.DataParallel",
                "Use DistributedDataParallel under `torus launch --cuda`, or set "
                "CUDA_VISIBLE_DEVICES=0 and name one device.",
            )
        initialize(self, module.to(tpu.get_device()), device_ids, *args, **kwargs)

    nn.DataParallel.__init__ = on_one  # type: ignore[method-assign]


def device_count() -> int:
    count = tpu.device_count()
    if count < _chips_on_host():
        notices.note(
            f"the script was shown {count} of this host's {_chips_on_host()} devices. "
            "`torus launch --cuda` and CUDA_VISIBLE_DEVICES give it more"
        )
    return count


def install() -> None:
    _offer_visible_devices()
    _number_spawned_workers()
    _keep_data_parallel_to_one_device()
