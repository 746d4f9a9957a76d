"""A plan, and its forms as text and as JSON."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_torus._cache import readable
from torch_torus.tpu._report import Line
from torch_torus.tpu._rules import Finding, by_rule

FORMAT_VERSION = 1
ROLES = ("parameters", "gradients", "optimizer_state", "activations")


@dataclass(frozen=True)
class Share:
    """What one line accounts for: bytes, or seconds."""

    file: str
    line: int
    backward: bool
    function: str
    amount: float


@dataclass(frozen=True)
class Advice:
    kind: str
    text: str
    file: str
    line: int
    gain_seconds: float
    gain_fraction: float


@dataclass(frozen=True)
class PlannedProgram:
    id: str
    """The name of its file under TORUS_DUMP."""
    name: str
    launches: int
    compile_seconds: float
    refusal: str | None


@dataclass(frozen=True)
class Plan:
    """What a job would take on one device of a target. It prints as a report."""

    target: str
    devices: int
    steps: int
    compiled: bool
    fits: bool
    cause: str | None
    peak_bytes: int
    capacity_bytes: int
    peak_phase: str
    memory: dict[str, int]
    memory_lines: tuple[Share, ...]
    timeline: dict[str, list[int]]
    step_seconds: float
    collective_seconds: float
    step_flops: int
    flop_utilization: float
    estimate_basis: str
    costliest_lines: tuple[Share, ...]
    compile_seconds: float
    programs: tuple[PlannedProgram, ...]
    new_programs_in_last_step: int
    compiles: tuple[Line, ...]
    compile_lines: tuple[Share, ...]
    host_reads: tuple[Line, ...]
    placeholder_reads: tuple[Line, ...]
    fallbacks: tuple[Line, ...]
    findings: tuple[Finding, ...]
    advice: tuple[Advice, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        plain: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(self)))
        return {"format": "torus-plan", "version": FORMAT_VERSION, **plain}

    def __str__(self) -> str:
        return "\n".join(_lines(self))

    __repr__ = __str__


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s" if seconds < 1000 else f"{seconds:.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def where(place: Share | Line | Advice) -> str:
    file = place.file.rpartition("site-packages/")[2]
    function = getattr(place, "function", "")
    return (
        (f"{file}:{place.line}" if place.line else "an unknown line")
        + (f" in {function}" if function and function != "<module>" else "")
        + (" (backward)" if getattr(place, "backward", False) else "")
    )


def answer(plan: Plan) -> str:
    """With nothing compiled, the peak is an estimate."""
    if not plan.fits:
        return "no"
    if plan.compiled:
        return "yes"
    return "likely" if plan.peak_bytes < 0.9 * plan.capacity_bytes else "maybe"


def headline(plan: Plan) -> str:
    verdicts = {
        "yes": "fits",
        "likely": "should fit",
        "maybe": "may just fit",
        "no": "does not fit",
    }
    verdict = verdicts[answer(plan)]
    return (
        f"{plan.target}: {verdict}. The peak is {'' if plan.compiled else 'about '}"
        f"{readable(plan.peak_bytes)} of {readable(plan.capacity_bytes)} on a device, "
        f"{plan.peak_phase}."
    )


def speed(plan: Plan) -> str:
    collectives = f", {duration(plan.collective_seconds)} of it in collectives"
    return (
        f"Estimated: {duration(plan.step_seconds)} a step"
        f"{collectives if plan.collective_seconds else ''}, at {plan.flop_utilization:.1%} FLOP "
        f"utilisation ({plan.step_flops / 1e12:.4g} TFLOP on a device)."
    )


def compiling(plan: Plan) -> str:
    took = f" took {duration(plan.compile_seconds)} to compile here" if plan.compiled else ""
    late = plan.new_programs_in_last_step
    return (
        f"{len(plan.programs)} programs{took}. "
        f"{late or 'None'} of them {'was' if late <= 1 else 'were'} new in step {plan.steps}."
    )


def tables(plan: Plan) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each table's title, and its rows of an amount and a text."""

    def counted(lines: Sequence[Line]) -> list[tuple[str, str]]:
        return [
            (str(line.count), "; ".join([where(line), *line.details[-1:]])) for line in lines[:10]
        ]

    yield (
        "Memory at the peak",
        [(readable(plan.memory[role]), role.replace("_", " ")) for role in ROLES],
    )
    yield (
        "Lines that hold the most",
        [(readable(int(x.amount)), where(x)) for x in plan.memory_lines[:5]],
    )
    yield (
        "Costliest lines (estimates)",
        [(duration(x.amount), where(x)) for x in plan.costliest_lines[:5]],
    )
    yield "Slowest to compile", [(duration(x.amount), where(x)) for x in plan.compile_lines[:3]]
    yield (
        "Lines with more than one program, and the last cause",
        counted([line for line in plan.compiles if line.details][:5]),
    )
    yield f"Host reads in {plan.steps} steps", counted(plan.host_reads)
    yield (
        "Reads that got placeholders, and may have changed the path",
        counted(plan.placeholder_reads),
    )
    yield "CPU fallbacks, whose time is not in the estimate", counted(plan.fallbacks)
    yield (
        "Findings of the TPU's known rules",
        [
            (first.effect, f"{first.text} See {', '.join(places)}.")
            for first, places in by_rule(plan.findings)
        ],
    )
    yield (
        "Advice (estimated gain)",
        [(f"{each.gain_fraction:.0%}", f"{each.text} See {where(each)}.") for each in plan.advice],
    )


def _wrapped(text: str, head: str = "") -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _lines(plan: Plan) -> Iterator[str]:
    for text in headline(plan), plan.cause, speed(plan), plan.estimate_basis, compiling(plan):
        if text:
            yield _wrapped(text)
    for title, rows in tables(plan):
        if rows:
            yield f"\n{title}"
            yield from (_wrapped(text, f"{amount:>12}  ") for amount, text in rows)
    if plan.notes:
        yield "\nNotes"
        yield from (_wrapped(note, "  - ") for note in plan.notes)


def comparison(plans: Sequence[Plan]) -> list[list[str]]:
    """The first row has the headings."""
    rows = [["Target", "Devices", "Fits", "Peak", "Capacity", "Step (est.)", "Utilisation (est.)"]]
    for plan in plans:
        sizes = readable(plan.peak_bytes), readable(plan.capacity_bytes)
        rates = duration(plan.step_seconds), f"{plan.flop_utilization:.1%}"
        rows.append([plan.target, str(plan.devices), answer(plan), *sizes, *rates])
    return rows


def as_text(plans: Sequence[Plan]) -> str:
    parts = list(map(str, plans))
    if len(plans) > 1:
        rows = comparison(plans)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        parts.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    return "\n\n".join(parts)


def as_json(plans: Sequence[Any]) -> str:
    """An object for one target, and a list of them for several."""
    forms = [plan.to_dict() for plan in plans]
    return json.dumps(forms if len(forms) > 1 else forms[0], indent=1) + "\n"
