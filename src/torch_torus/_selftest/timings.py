"""A few timings, each beside PyTorch's CPU device. They are reported, and never judged."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from torch_torus import tpu
from torch_torus._selftest.compare import Check

_SECONDS = 1.5


def _median_seconds(work: Callable[[Tensor], object], x: Tensor) -> float:
    def once() -> float:
        start = time.perf_counter()
        kept = work(x)
        if not x.is_cpu:
            tpu.synchronize()
        del kept
        return time.perf_counter() - start

    once()  # It compiles.
    times = [once() for _ in range(3)]
    times += [once() for _ in range(min(int(_SECONDS / max(times)), 200))]
    return statistics.median(times)


def _compare(
    work: Callable[[Tensor], object], side: int, dtype: torch.dtype = torch.float32
) -> str:
    x = torch.randn(side, side, dtype=dtype)
    ours, theirs = _median_seconds(work, x.to("tpu")), _median_seconds(work, x)
    return (
        f"{ours * 1e3:.3g} ms, which is {ours / theirs:.3g} times the CPU's {theirs * 1e3:.3g} ms"
    )


def _chain(x: Tensor, length: int) -> Tensor:
    for _ in range(length // 2):
        x = x * 0.5 + 1
    return x


CHECKS: dict[str, Check] = {
    "float32-matmul-2048": functools.partial(_compare, lambda x: x @ x, 2048),
    "bfloat16-matmul-1024": functools.partial(_compare, lambda x: x @ x, 1024, torch.bfloat16),
    "30-ops-on-2048-squared": functools.partial(_compare, lambda x: _chain(x, 30), 2048),
    "300-tiny-ops": functools.partial(_compare, lambda x: _chain(x, 300), 2),
    "one-item": functools.partial(_compare, lambda x: x.sum().item(), 2),
    "16-mib-there-and-back": functools.partial(
        _compare, lambda x: x.to("cpu", copy=True).to(x.device, copy=True), 2048
    ),
}
