"""What a device's memory holds at each event of a rehearsal."""

import collections
import itertools
from typing import NamedTuple

from torch_torus._planner.record import Buffer, Record, Role


class Usage(NamedTuple):
    by_role: list[list[int]]
    """For each role, the bytes at each event. A program's temporaries are activations."""
    peak_event: int
    peak_of_buffers: int
    """The most bytes without the temporaries."""
    holders: dict[int, int]
    """The bytes at the peak, by the place that made them."""


def _role(buffer: Buffer, record: Record) -> Role:
    # Such as DDP's buckets, which no parameter points to.
    outlives_step = any(
        buffer.first_event < end <= buffer.end_event - 1 for end in record.step_ends
    )
    is_alive = outlives_step or buffer.end_event == len(record.events)
    if buffer.role == Role.ACTIVATIONS and record.places[buffer.place].backward and is_alive:
        return Role.GRADIENTS
    return buffer.role


def usage(record: Record, temporary_bytes: list[int]) -> Usage:
    """`temporary_bytes` has a figure for each program."""
    changes = [[0] * (len(record.events) + 1) for _ in Role]
    for buffer in record.buffers:
        role = _role(buffer, record)
        changes[role][buffer.first_event] += buffer.bytes
        changes[role][buffer.end_event] -= buffer.bytes
    by_role = [list(itertools.accumulate(each[:-1])) for each in changes]
    peak_of_buffers = max(map(sum, zip(*by_role, strict=True)))
    temporaries = [
        0 if event.program is None else temporary_bytes[event.program] for event in record.events
    ]
    by_role[Role.ACTIVATIONS] = list(
        map(sum, zip(by_role[Role.ACTIVATIONS], temporaries, strict=True))
    )

    totals = list(map(sum, zip(*by_role, strict=True)))
    peak = max(reversed(range(len(totals))), key=totals.__getitem__)
    holders: collections.Counter[int] = collections.Counter()
    for buffer in record.buffers:
        if buffer.first_event <= peak < buffer.end_event:
            holders[buffer.place] += buffer.bytes
    if (program := record.events[peak].program) is not None and temporaries[peak]:
        sizes = [op.output_bytes for op in record.programs[program].ops]
        holders[record.events[peak].places[sizes.index(max(sizes))]] += temporaries[peak]
    return Usage(by_role, peak, peak_of_buffers, holders)
