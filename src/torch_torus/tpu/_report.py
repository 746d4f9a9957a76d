"""Where the slow events came from."""

from dataclasses import dataclass

from torch_torus import _C
from torch_torus.tpu import _rules


@dataclass(frozen=True)
class Line:
    """The events of one kind at one line of the program."""

    file: str
    line: int
    backward: bool
    """Whether they came in the backward pass of that line."""
    count: int
    details: tuple[str, ...]
    """The latest few: what changed before a recompile, or the ops that fell back."""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else "an unknown line"
        head = f"{self.count:7}  {place}{' (backward)' if self.backward else ''}"
        return "\n".join([head, *(f"{'':11}{detail}" for detail in self.details)])


@dataclass(frozen=True)
class Report:
    """Each list has the most frequent or the gravest first. It prints as a table."""

    compiles: tuple[Line, ...]
    """Programs that were compiled, or loaded from the cache on disk."""
    host_reads: tuple[Line, ...]
    fallbacks: tuple[Line, ...]
    findings: tuple[_rules.Finding, ...]
    """What the TPU's known rules say of the programs in `compiles`."""

    def __str__(self) -> str:
        text = []
        sections = {
            "Compiles": self.compiles,
            "Host reads": self.host_reads,
            "CPU fallbacks": self.fallbacks,
        }
        for title, lines in sections.items():
            text += [f"{title}: {sum(line.count for line in lines)}", *map(str, lines)]
        text.append(f"Findings of the TPU's known rules: {len(self.findings)}")
        for first, places in _rules.by_rule(self.findings):
            text.append(f"  {first.effect.capitalize()} ({first.rule}). {first.text}")
            text += [f"{'':11}{place}" for place in places]
        return "\n".join(text)

    __repr__ = __str__


def lines_by_event() -> list[tuple[Line, ...]]:
    """Compiles, host reads, fallbacks, and the reads that a rehearsal gave placeholders."""
    sections: tuple[dict[tuple[str, int, bool], Line], ...] = {}, {}, {}, {}
    # Each call on a line has an entry of its own.
    for event, file, number, backward, count, details in _C.journal():
        place = file, number, backward
        known = sections[event].get(place, Line(*place, 0, ()))
        merged = tuple(dict.fromkeys([*known.details, *details]))
        sections[event][place] = Line(*place, known.count + count, merged)
    return [tuple(sorted(lines.values(), key=lambda line: -line.count)) for lines in sections]


def report() -> Report:
    """Lists by line the compiles, host reads, fallbacks and findings since `reset_stats`."""
    compiles, host_reads, fallbacks, _ = lines_by_event()
    return Report(compiles, host_reads, fallbacks, _rules.findings())
