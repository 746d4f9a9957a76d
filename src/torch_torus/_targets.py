"""Slices by their names in the cloud, such as "v6e-64"."""

import itertools
import math
import re
from dataclasses import dataclass

from torch_torus import _settings
from torch_torus._chips import SPECIFICATIONS

_GENERATIONS = {"v4": "v4", "v5e": "v5e", "v5litepod": "v5e", "v5p": "v5p", "v6e": "v6e"}
_GENERATIONS |= dict.fromkeys(["7x", "v7", "v7x", "tpu7x"], "v7")
_FLAT = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_BELOW_A_CUBE = [(1, 1, 1), (2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
_POD_CHIPS = {"v4": 4096, "v5p": 8960, "v7": 9216}
_CUBE = 64


@dataclass(frozen=True)
class Target:
    name: str
    generation: str
    """A key of `SPECIFICATIONS`, "cpu" or "cuda"."""
    shape: tuple[int, ...]
    """The chips along each axis."""

    @property
    def is_tpu(self) -> bool:
        return self.generation in SPECIFICATIONS

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def devices_per_chip(self) -> int:
        return SPECIFICATIONS[self.generation].devices_per_chip if self.is_tpu else 1

    @property
    def devices(self) -> int:
        return self.chips * self.devices_per_chip

    @property
    def hosts(self) -> int:
        fits_one = not self.is_tpu or self.chips <= (8 if len(self.shape) == 2 else 4)
        return 1 if fits_one else self.chips // 4

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def rings(self) -> tuple[bool, ...]:
        """For each axis, whether its ends are linked."""
        if len(self.shape) == 3:
            return (self.chips >= _CUBE,) * 3
        return tuple(side == 16 for side in self.shape)


def _of_cubes(chips: int) -> tuple[int, ...]:
    """The most compact block of 4x4x4 cubes."""
    cubes = chips // _CUBE
    divisors = [number for number in range(1, cubes + 1) if cubes % number == 0]
    blocks = itertools.combinations_with_replacement(divisors, 3)
    return tuple(4 * side for side in min((b for b in blocks if math.prod(b) == cubes), key=sum))


def _shape(name: str, generation: str, size: int | None) -> tuple[int, ...]:
    if generation not in _POD_CHIPS:
        flat = {math.prod(shape): shape for shape in _FLAT}
        if size is not None and size not in flat:
            sizes = ", ".join(map(str, flat))
            raise ValueError(f"There is no target {name!r}: that kind has {sizes} chips.")
        return flat[size or 1]

    small = {2 * math.prod(shape): shape for shape in _BELOW_A_CUBE}
    if size is None or size in small:
        return small[size or 2]
    if size % (2 * _CUBE) == 0 and 0 < size <= 2 * _POD_CHIPS[generation]:
        return _of_cubes(size // 2)
    raise ValueError(
        f"There is no target {name!r}. Its number counts cores, two to a chip: "
        f"{', '.join(map(str, small))}, or a multiple of 128 up to {2 * _POD_CHIPS[generation]}."
    )


def parse(name: str) -> Target:
    """A generation alone, such as "v5e", is one chip."""
    match = re.fullmatch(r"([a-z0-9]+)(?:-([0-9]{1,9}))?", name.strip().lower())
    if match is None or match[1] not in {"cpu", "cuda", *_GENERATIONS}:
        raise ValueError(
            f"There is no target {name!r}. Name a slice, such as v4-32, v5e-16, v5p-128, v6e-8 or "
            "7x-64; a generation alone for one chip; cpu; or cuda."
        )
    size = None if match[2] is None else int(match[2])
    if match[1] in _GENERATIONS:
        generation = _GENERATIONS[match[1]]
        return Target(match[0], generation, _shape(name, generation, size))
    if size is not None and not 1 <= size <= _settings.MAX_CPU_DEVICES:
        raise ValueError(
            f"There is no target {name!r}: the most is {match[1]}-{_settings.MAX_CPU_DEVICES}."
        )
    return Target(match[0], match[1], (size or 1,))
