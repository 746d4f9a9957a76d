"""What a rehearsal is asked, and what it leaves behind."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from torch_torus._targets import Target
from torch_torus.tpu._modes import Precision
from torch_torus.tpu._report import Line
from torch_torus.tpu._rules import Finding


class PlanError(RuntimeError):
    """No plan could be made."""


@dataclass(frozen=True)
class Request:
    work: bytes
    """A pickle of a `Script`, or of a function and its arguments."""
    target: Target
    steps: int
    timeout: float
    search_path: list[str]
    precision: int = Precision.HIGHEST.value
    """The caller's level for float32 products."""


class Failure(NamedTuple):
    message: str
    needs_launcher: bool = False
    """Whether the script asked for a variable that `torchrun` sets."""


class Role(enum.IntEnum):
    ACTIVATIONS = 0
    PARAMETERS = 1
    GRADIENTS = 2
    OPTIMIZER_STATE = 3


class Place(NamedTuple):
    file: str
    line: int
    backward: bool
    function: str


class Product(NamedTuple):
    """`batch` products of [rows, depth] by [depth, columns]."""

    dtype: str
    element_bytes: int
    batch: int
    rows: int
    depth: int
    columns: int
    passes: int

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.depth * self.columns


class Op(NamedTuple):
    name: str
    products: list[Product]
    ranks: int
    """For a collective, the size of its group. Else 0."""
    input_bytes: int
    output_bytes: int
    traffic_bytes: int
    """What it reads from memory and writes there, once fused. An estimate."""
    sources: set[int]
    """The ops of its program whose results it takes."""


class Program(NamedTuple):
    id: str
    name: str
    text: str
    labelled: str
    options: bytes
    temporary_bytes: int
    """An estimate."""
    ops: list[Op]


class Event(NamedTuple):
    program: int | None
    """None for an upload."""
    places: list[int]
    """One for each op."""


class Buffer(NamedTuple):
    bytes: int
    role: Role
    place: int
    first_event: int
    end_event: int


@dataclass(frozen=True)
class Record:
    programs: list[Program]
    places: list[Place]
    events: list[Event]
    buffers: list[Buffer]
    step_ends: list[int]
    """How many events there had been at the end of each step."""
    lines: list[tuple[Line, ...]]
    """See `lines_by_event`."""
    findings: tuple[Finding, ...]
    notes: list[str]

    @property
    def last_step(self) -> range:
        return range([0, *self.step_ends][-2], self.step_ends[-1])
