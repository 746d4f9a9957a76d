"""What a TPU's compiler is known to refuse or to run badly, in the programs so far."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_torus import _C

_EFFECTS = ("refused", "may be refused", "slow", "wasteful", "inexact")
_MOST_PLACES = 3


@dataclass(frozen=True)
class Finding:
    """One op on one line that breaks one rule."""

    rule: str
    effect: str
    """One of `_EFFECTS`. The first is an error, and the others are warnings."""
    text: str
    source: str
    op: str
    file: str
    line: int
    backward: bool

    @property
    def is_error(self) -> bool:
        return self.effect == "refused"


def findings() -> tuple[Finding, ...]:
    """The gravest first."""
    rules = [
        (name, _EFFECTS[effect], text, source) for name, effect, text, source in _C.tpu_rules()
    ]
    # Each call on a line has an entry of its own.
    return tuple(Finding(*rules[found[0]], *found[1:]) for found in sorted(set(_C.findings())))


def by_rule(found: Sequence[Finding]) -> Iterator[tuple[Finding, list[str]]]:
    """The first finding of each rule, and a few of its places."""
    for _, group in itertools.groupby(found, lambda finding: finding.rule):
        alike = list(group)
        places = [
            f"{each.op} at "
            + (f"{each.file}:{each.line}" if each.line else "an unknown line")
            + (" (backward)" if each.backward else "")
            for each in alike[:_MOST_PLACES]
        ]
        more = len(alike) - len(places)
        yield alike[0], [*places, f"and {more} more"] if more else places
