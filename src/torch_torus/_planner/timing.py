"""Estimates of how long programs and collectives take."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch_torus._chips import PERFORMANCE, SPECIFICATIONS
from torch_torus._planner.record import Op, Product, Program, Record
from torch_torus._targets import Target
from torch_torus._tpu_compiler import Verdict

# The shares of the published rates that work reaches, fitted to the jobs in docs/planning.md. That
# of the matrix unit goes by its side.
_MATRIX_EFFICIENCY = {1: 1.0, 128: 0.95, 256: 0.75}
_MEMORY_EFFICIENCY = 0.6
_HOP_SECONDS = 1e-6
_ROWS_IN_A_TILE = 8


def rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Device:
    target: Target
    capacity: int
    flops: float
    memory_rate: float
    link_rate: float
    tile: int
    hertz: float

    @staticmethod
    def of(target: Target) -> "Device":
        if target.generation == "cuda":  # Round figures for an H100.
            return Device(target, 75 << 30, 5e14, 3e12, 4e11, 1, math.inf)
        if not target.is_tpu:  # Round figures for a laptop's core.
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
            return Device(target, memory, 5e10 * (os.cpu_count() or 1), 1e10, 5e9, 1, math.inf)
        chip, shares = PERFORMANCE[target.generation], target.devices_per_chip
        flops = SPECIFICATIONS[target.generation].bf16_flops_per_chip
        return Device(
            target,
            chip.usable_bytes_per_device,
            flops / shares,
            chip.memory_bytes_per_second / shares,
            chip.link_bytes_per_second / shares,
            chip.matrix_unit_side,
            flops / (2 * chip.matrix_units * chip.matrix_unit_side**2),
        )

    def product_seconds(self, product: Product, tile: int) -> float:
        """Either operand can be the one that stays in the matrix unit, padded to its tiles."""
        rows, columns, strip = product.rows, product.columns, min(tile, _ROWS_IN_A_TILE)
        area = min(
            rounded_up(rows, strip) * rounded_up(columns, tile),
            rounded_up(rows, tile) * rounded_up(columns, strip),
        )
        passes = product.passes if product.dtype == "f32" and self.target.is_tpu else 1
        return 2 * product.batch * area * rounded_up(product.depth, tile) * passes / self.flops

    def arithmetic_seconds(self, op: Op, tile: int) -> float:
        return sum(self.product_seconds(product, tile) for product in op.products)

    def collective_seconds(self, op: Op) -> float:
        """Rings along as few axes as hold the group."""
        if op.name == "c10d::transfer":
            return op.input_bytes / self.link_rate + _HOP_SECONDS
        chips = op.ranks / self.target.devices_per_chip
        links = hops = 0
        for side, is_ring in sorted(
            zip(self.target.shape, self.target.rings, strict=True), reverse=True
        ):
            if chips <= 1 and links:
                break
            links += 2 if is_ring and chips >= side else 1
            hops += math.ceil(min(chips, side))
            chips /= side
        rounds = {"c10d::all_reduce": 2, "c10d::broadcast": 2, "c10d::all_to_all": max(1, hops / 8)}
        moved = max(op.input_bytes, op.output_bytes) * (op.ranks - 1) / op.ranks
        return rounds.get(op.name, 1) * (moved / (links * self.link_rate) + hops * _HOP_SECONDS)

    def own_seconds(self, op: Op) -> float:
        """From its tiles, its passes and the bytes that it moves."""
        if op.ranks:
            return self.collective_seconds(op)
        arithmetic = self.arithmetic_seconds(op, self.tile) / _MATRIX_EFFICIENCY[self.tile]
        return max(arithmetic, self.memory_seconds(op.traffic_bytes))

    def memory_seconds(self, traffic_bytes: int) -> float:
        return traffic_bytes / (self.memory_rate * _MEMORY_EFFICIENCY)

    def op_seconds(self, program: Program, verdict: Verdict) -> list[float]:
        """What each op adds to the program's time. The compiler's total counts, if it has one."""
        seconds = list(map(self.own_seconds, program.ops))
        if verdict.cycles:
            # The compiler has no figure for some kernels.
            least = sum(self.arithmetic_seconds(op, 1) for op in program.ops)
            pairs = list(zip(program.ops, seconds, strict=True))
            # An op that is fused away still has its share of a program that does nothing else.
            own = [0 if op.ranks else each + _HOP_SECONDS for op, each in pairs]
            scale = max(verdict.cycles / self.hertz, least) / (sum(own) or math.inf)
            seconds = [
                each if op.ranks else share * scale
                for (op, each), share in zip(pairs, own, strict=True)
            ]
        return _overlapped(program.ops, seconds)


def _overlapped(ops: list[Op], seconds: list[float]) -> list[float]:
    """A collective hides behind the ops of its program that it neither waits for nor holds up.

    Between programs there is no overlap, since a device runs one at a time.
    """
    if not any(op.ranks for op in ops):
        return seconds
    ancestors: list[int] = []  # A bit for each op.
    for op in ops:
        ancestors.append(0)
        for source in op.sources:
            ancestors[-1] |= ancestors[source] | 1 << source
    exposed = list(seconds)
    spare = {at: seconds[at] for at, op in enumerate(ops) if not op.ranks}
    for at in (at for at, op in enumerate(ops) if op.ranks):
        for other in spare:
            if not (ancestors[at] >> other | ancestors[other] >> at) & 1:
                hidden = min(exposed[at], spare[other])
                exposed[at] -= hidden
                spare[other] -= hidden
    return exposed


class Run(NamedTuple):
    """One run of an op."""

    op: Op
    place: int
    seconds: float


def runs_of_last_step(record: Record, verdicts: list[Verdict], device: Device) -> Iterator[Run]:
    seconds = list(map(device.op_seconds, record.programs, verdicts))
    for program, places in (record.events[event] for event in record.last_step):
        if program is not None:
            yield from map(Run, record.programs[program].ops, places, seconds[program])
