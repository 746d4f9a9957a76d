"""Devices, steps and saving."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_torus import _C, tpu
from torch_torus.compat import _ranks
from torch_torus.tpu import _modes
from torch_torus.tpu._loader import map_batch

counters: collections.Counter[str] = collections.Counter()
_closures: list[tuple[Callable[..., object], Sequence[Any]]] = []
_PRECISIONS = ("default", "high", "highest")


def device(index: int | None = None) -> torch.device:
    if index not in (None, 0, _ranks.local_ordinal()):
        raise IndexError(f"There is no device {index}: each process has one. Use torch_xla.launch.")
    return tpu.get_device()


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return device(n)


def devices() -> list[torch.device]:
    return [device()]


def device_count() -> int:
    return 1


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(device())]


def xla_device_hw(device: object) -> str:
    return _ranks.device_type()


def set_replication(device: object, devices: object) -> None:
    """Every process is a replica already."""


def get_memory_info(device: object = None) -> dict[str, int]:
    free, total = tpu.mem_get_info()
    return {
        "bytes_used": total - free,
        "bytes_limit": total,
        "peak_bytes_used": tpu.max_memory_reserved(),
    }


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    counters["MarkStep"] += 1
    _C.flush(tpu.current_device())
    if wait:
        wait_device_ops()
    while _closures:
        closure, args = _closures.pop(0)
        closure(*args)


mark_step = sync


def wait_device_ops(devices: Sequence[object] = ()) -> None:
    if tpu.is_initialized():
        tpu.synchronize()


def add_step_closure(
    closure: Callable[..., object], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    """It runs at the next `sync`, on that thread."""
    _closures.append((closure, args))


def eager_mode(enable: bool) -> None:
    _modes.set_mode("fused" if enable else "lazy")


def is_eager_mode() -> bool:
    return _modes.get_mode() != tpu.EagerMode.LAZY


@contextlib.contextmanager
def _one_step(full_graph: bool) -> Iterator[None]:
    with tpu.set_eager_mode("lazy"):
        reads = tpu.stats()["host_reads"] if full_graph else 0
        yield
        if full_graph and tpu.stats()["host_reads"] != reads:
            raise RuntimeError(
                "full_graph=True, but the step read a tensor on the host. "
                "print(torch.tpu.report()) says where."
            )
        sync()


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: dict[str, Any] | None = None,
) -> Any:
    if max_different_graphs is not None or custom_compile_options:
        raise NotImplementedError(
            "Torus's torch_xla.compile has no max_different_graphs or custom_compile_options. "
            "torch.tpu.report() lists recompiles, and torch.compile takes XLA's options."
        )
    return _one_step(full_graph) if f is None else _one_step(full_graph)(f)


step = compile


def extract_compiled_graph(graph: Any, arguments: object) -> Any:
    """For the backend "openxla". The graph's ops join the step's program."""
    return graph


def manual_seed(seed: int, device: object = None) -> None:
    tpu.manual_seed(seed)


def get_rng_state(device: object = None) -> int:
    """The seed, with the offset above its 64 bits."""
    return int.from_bytes(bytes(tpu.get_rng_state().tolist()), "little")


def set_rng_state(seed: int, device: object = None) -> None:
    if seed < 1 << 64:
        return tpu.manual_seed(seed)
    return tpu.set_rng_state(torch.tensor(list(seed.to_bytes(16, "little")), dtype=torch.uint8))


def set_mat_mul_precision(precision: str) -> None:
    if precision not in _PRECISIONS:
        raise ValueError(f"The precision must be one of {_PRECISIONS}, but is {precision!r}.")
    _C.exchange_precision(_PRECISIONS.index(precision))


def get_mat_mul_precision() -> str:
    return _PRECISIONS[_C.chosen_precision()]


def optimization_barrier_(tensors: Sequence[torch.Tensor]) -> None:
    """XLA moves nothing across the end of a program."""
    _C.flush(tpu.current_device())


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def send_cpu_data_to_device(datas: Any, device: Any, input_sharding: Any = None) -> Any:
    moved = map_batch(lambda x: x.to(device) if torch.is_tensor(x) else x, datas)
    moved = [moved] if torch.is_tensor(datas) else moved
    return moved if input_sharding is None else input_sharding.apply(moved)


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    def on_host(x: Any) -> Any:
        whole = x.full_tensor() if isinstance(x, DTensor) else x  # Every rank takes part in that.
        return whole.cpu() if convert and torch.is_tensor(whole) else whole

    return map_batch(on_host, data)


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    writes = not master_only or _ranks.is_master_ordinal(local=not global_master)
    on_host = _maybe_convert_to_cpu(data, convert=writes)
    if writes:
        torch.save(on_host, file_or_path)


class RateTracker:
    def __init__(self, smooth_factor: float | None = None) -> None:
        self._keep = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last = time.perf_counter()
        self._total = self._recent = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count
        self._recent += count

    def rate(self) -> float:
        now = time.perf_counter()
        latest = self._recent / (now - self._last)
        self._rate = (
            latest if self._rate is None else self._keep * self._rate + (1 - self._keep) * latest
        )
        self._last, self._recent = now, 0
        return self._rate

    def global_rate(self) -> float:
        return self._total / (time.perf_counter() - self._start)
