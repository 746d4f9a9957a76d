"""Packs a step's tokens into batches of a few sizes, which the warm-up has compiled."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from torch_torus import tpu
from torch_torus.vllm.requests import Request

_Item = TypeVar("_Item")
Integers = npt.NDArray[np.int32]


def chunks(items: Sequence[_Item], size: int) -> Iterator[Sequence[_Item]]:
    return (items[at : at + size] for at in range(0, len(items), size))


def runs_on_the_host() -> bool:
    return tpu.get_device_name() == "XLA cpu"


def _up_to(sizes: list[int], needed: int) -> list[int]:
    return sizes[: bisect.bisect_left(sizes, needed) + 1]


@dataclass(frozen=True)
class Sizes:
    tokens: list[int]
    """Of the model's batches."""
    rows: list[int]
    """Of the sampler's."""
    seeded: int
    """A seeded request only ever meets this one, so its bits do not depend on the traffic."""
    sequences: int

    @staticmethod
    def of(scheduler: Any) -> "Sizes":
        # A CPU pays for every row, and an accelerator hardly for the first hundred.
        if runs_on_the_host():
            tokens, rows, seeded = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128], [1, 2, 4, 8, 16], 8
        else:
            tokens, rows, seeded = [16 << power for power in range(8)], [16, 64, 128], 128
        sequences = max(scheduler.max_num_seqs, seeded)
        tokens = _up_to(tokens, max(scheduler.max_num_batched_tokens, seeded))
        return Sizes(tokens, _up_to(rows, sequences), seeded, sequences)

    def room(self, sizes: list[int], count: int, is_seeded: bool) -> int:
        return self.seeded if is_seeded else sizes[bisect.bisect_left(sizes, count)]


class Span(NamedTuple):
    request: Request
    positions: range


class Batch(NamedTuple):
    spans: list[Span]
    room: int
    is_seeded: bool = False


def _filled(spans: list[Span], most_tokens: int, most_spans: int) -> Iterator[list[Span]]:
    batch: list[Span] = []
    free = most_tokens
    for request, positions in spans:
        while positions:
            batch.append(Span(request, positions[:free]))
            positions, free = positions[free:], free - len(batch[-1].positions)
            if free == 0 or len(batch) == most_spans:
                yield batch
                batch, free = [], most_tokens
    if batch:
        yield batch


def split(spans: list[Span], sizes: Sizes) -> Iterator[Batch]:
    """They keep their order, since a request may read blocks that an earlier one is to write."""
    unseeded = [span for span in spans if not span.request.is_seeded]
    for batch in _filled(unseeded, sizes.tokens[-1], sizes.sequences):
        count = sum(len(span.positions) for span in batch)
        yield Batch(batch, sizes.room(sizes.tokens, count, is_seeded=False))
    # Each token attends by itself, and so alike in a prompt, in a reply and after preemption.
    singles = [
        Span(request, range(position, position + 1))
        for request, positions in spans
        if request.is_seeded
        for position in positions
    ]
    for chunk in chunks(singles, sizes.seeded):
        yield Batch(list(chunk), sizes.seeded, is_seeded=True)


def pack(
    batch: Batch, sizes: Sizes, block_size: int, table_width: int
) -> tuple[Integers, Integers]:
    """For each token its id, position and block, and for each sequence its start, length and table.

    Padding goes to block 0, which vLLM gives to no request.
    """
    tokens = np.zeros((3, batch.room), np.int32)
    sequences = np.zeros((min(batch.room, sizes.sequences) + 1, 2 + table_width), np.int32)
    row = 0
    for index, (request, positions) in enumerate(batch.spans):
        blocks = request.blocks[: (positions.stop - 1) // block_size + 1]
        sequences[index, : 2 + len(blocks)] = row, positions.stop, *blocks
        tokens[:, row : row + len(positions)] = (
            request.tokens[positions.start : positions.stop],
            positions,
            [blocks[position // block_size] for position in positions],
        )
        row += len(positions)
    sequences[len(batch.spans) :, 0] = row
    return tokens, sequences
