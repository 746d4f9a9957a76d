"""Published figures for each generation of TPU."""

from typing import NamedTuple

_GIB = 1 << 30


class Specification(NamedTuple):
    devices_per_chip: int
    hbm_bytes_per_chip: int
    bf16_flops_per_chip: float
    sparse_cores_per_device: int
    sparse_core_simd_width: int


SPECIFICATIONS = {
    "v4": Specification(1, 32 * _GIB, 275e12, 0, 0),
    "v5e": Specification(1, 16 * _GIB, 197e12, 0, 0),
    "v5p": Specification(1, 95 * _GIB, 459e12, 4, 8),
    "v6e": Specification(1, 32 * _GIB, 918e12, 2, 8),
    "v7": Specification(2, 192 * _GIB, 2307e12, 2, 16),
    "v8t": Specification(1, 231 * 10**9, 996.1e12, 2, 16),
    "v8i": Specification(2, 309 * 10**9, 1101e12, 1, 16),
}
