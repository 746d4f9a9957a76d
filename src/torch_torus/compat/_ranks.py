"""Processes and their ordinals. Each process drives one device."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from torch_torus import _C, _platforms, _worker
from torch_torus._environment import temporarily


def _number(name: str, default: int) -> int:
    return int(os.environ.get(name) or default)


def world_size() -> int:
    return _number("WORLD_SIZE", 1)


def global_ordinal() -> int:
    return _number("RANK", 0)


def local_ordinal() -> int:
    return _number("LOCAL_RANK", 0)


def local_process_count() -> int:
    return _number("LOCAL_WORLD_SIZE", 1)


def host_index() -> int:
    return global_ordinal() // local_process_count()


def addressable_runtime_device_count() -> int:
    return 1


process_index = global_ordinal
process_count = global_device_count = global_runtime_device_count = world_size
local_device_count = local_process_count


def device_type() -> str:
    return "TPU" if _platforms.generation() else "CPU"


def num_available_devices() -> int:
    return _platforms.devices_on_host() if _platforms.is_tpu() else 0


def is_master_ordinal(local: bool = True) -> bool:
    return (local_ordinal() if local else global_ordinal()) == 0


def master_print(*args: object, fd: Any = None, local: bool = False, flush: bool = False) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def initialize_cache(path: str, readonly: bool = False) -> None:
    """Any number of processes can write to our cache, so `readonly` changes nothing."""
    if _C.is_open():
        warnings.warn("The device is open, so its cache stays where it is.", stacklevel=2)
    os.environ["TORUS_CACHE_DIR"] = os.fspath(path)


def join() -> None:
    if "RANK" in os.environ:
        dist.init_process_group("tpu_dist")
    else:
        dist.init_process_group("tpu_dist", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]


def are_several() -> bool:
    """Joins them if so. A PyTorch/XLA program need not make a process group."""
    if world_size() > 1 and not dist.is_initialized():
        join()
    return world_size() > 1


def _places(count: int) -> list[dict[str, str]]:
    """What torchrun would set for each of this host's ranks."""
    worker, hosts, port = 0, ["localhost"], 29500
    if _platforms.is_tpu():
        worker, hosts, _ = _worker.describe(os.environ)
    if len(hosts) == 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            hosts, port = ["127.0.0.1"], probe.getsockname()[1]
    shared = {"WORLD_SIZE": count * len(hosts), "LOCAL_WORLD_SIZE": count}
    shared_text = {"MASTER_ADDR": hosts[0], "MASTER_PORT": str(port)}
    return [
        {
            name: str(value)
            for name, value in (
                shared | {"RANK": worker * count + rank, "LOCAL_RANK": rank}
            ).items()
        }
        | shared_text
        for rank in range(count)
    ]


def _await(processes: Sequence[Any]) -> None:
    running = {process.sentinel: (rank, process) for rank, process in enumerate(processes)}
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            rank, process = running.pop(sentinel)
            process.join()
            if process.exitcode != 0:
                raise RuntimeError(f"Local rank {rank} ended with status {process.exitcode}.")


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Where there is no TPU, CPU_NUM_DEVICES says how many processes."""
    count = nprocs or (num_available_devices() or _number("CPU_NUM_DEVICES", 1))
    if "RANK" in os.environ or count == 1:
        fn(global_ordinal(), *args)
        return
    if _C.is_open():
        raise RuntimeError("The device was used before the processes were started, and is taken.")
    if start_method not in ("spawn", "fork"):
        raise ValueError(f'start_method must be "spawn" or "fork", but is {start_method!r}.')

    processes = []
    try:
        for place in _places(count):
            arguments = place, fn, int(place["RANK"]), *args
            context: Any = multiprocessing.get_context(start_method)
            process = context.Process(target=_as_rank, args=arguments, daemon=daemon)
            with temporarily(place):  # A child imports torch before any code of ours runs there.
                process.start()
            processes.append(process)
        _await(processes)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _as_rank(place: dict[str, str], fn: Callable[..., object], *args: Any) -> None:
    _C.set_devices(int(place["LOCAL_WORLD_SIZE"]), int(place["LOCAL_RANK"]))
    fn(*args)
    if dist.is_initialized():  # multiprocessing skips the handlers at exit.
        _C.finish_collectives()


def launch(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)
