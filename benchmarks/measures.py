"""The ways in which a row is measured. Each gives a figure for each of its entries."""

import contextlib
import json
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from benchmarks.child import Caps, Child, Failure
from benchmarks.contenders import Contender
from torch_torus import _targets, _tpu_compiler
from torch_torus._environment import temporarily

FLOAT32_TOLERANCE = 1e-3
BFLOAT16_TOLERANCE = 2**-7
MORE_ROUNDS_FOR_SHORT_STEPS = 5


@dataclass(frozen=True)
class Entry:
    contender: Contender
    work: tuple[str, dict[str, Any]] | None
    units: int = 1
    """How many of what the row's time is for, such as ops, make a step."""
    warm_up: int = 3


@dataclass
class Figure:
    """Seconds, or a compiler's cycles or FLOPs."""

    samples: list[float] = field(default_factory=list)
    drift: float = 1
    """How much slower the row's first entry was in the same rounds than in all of its own."""
    bytes: float | None = None
    traffic: float | None = None
    """The bytes that a compiler expects to read and write."""
    answer: Any = None
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples) / self.drift

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        if len(self.samples) < 2:
            return 0
        low, middle, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / 2 / middle


@dataclass(frozen=True)
class Conditions:
    rounds: int
    caps: Caps
    shares_device: bool
    """A TPU serves one process at a time, so its contenders cannot take turns."""


Figures = dict[str, Figure]


def _start(entry: Entry, caps: Caps, **environment: str) -> Child:
    contender = entry.contender
    front_end = contender.front_end, contender.keywords
    job = {"work": entry.work, "front_end": front_end, "warm_up": entry.warm_up}
    command = [contender.python, "-m", "benchmarks.worker", json.dumps(job)]
    return Child(command, contender.environment | environment, caps)


def _agree(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance)
    return a is None or b is None or bool(a == b)


def disqualify(figures: Figures, tolerance: float = FLOAT32_TOLERANCE) -> list[str]:
    """Turns each figure whose answer is wrong into a failure, and returns their names."""
    answers = {name: figure.answer for name, figure in figures.items() if figure.samples}
    oracle = "PyTorch" if "PyTorch" in answers else next(iter(answers), "")
    wrong = [
        name for name, answer in answers.items() if not _agree(answer, answers[oracle], tolerance)
    ]
    for name in wrong:
        reason = f"computed {answers[name]}, and {oracle} {answers[oracle]}"
        figures[name] = Figure(answer=answers[name], failure=reason)
    return wrong


class _Turns:
    """Warm contenders that take turns. The first stays, and the others as many as fit memory."""

    def __init__(self, entries: dict[str, Entry], steps: int, conditions: Conditions) -> None:
        self.entries, self.steps, self.conditions = entries, steps, conditions
        self.figures = {name: Figure() for name in entries}
        self.first = next(iter(entries))
        self.beside_first: dict[str, list[float]] = {}
        self.children: dict[str, Child] = {}

    def attempt(self, name: str, request: int | None = None) -> Any:
        try:
            if request is not None:
                return self.children[name].ask(request)
            self.children[name] = _start(self.entries[name], self.conditions.caps)
            return self.children[name].reply()
        except Failure as failure:
            self.figures[name] = Figure(failure=str(failure))
            self.dismiss([name])
            return None

    def dismiss(self, names: list[str]) -> None:
        for name in self.children.keys() & names:
            self.children.pop(name).close()

    def time_rounds(self) -> None:
        for _ in range(self.conditions.rounds):
            for name in list(self.children):
                if reply := self.attempt(name, self.steps):
                    figure = self.figures[name]
                    figure.samples.append(reply["seconds"] / self.entries[name].units)
                    figure.bytes = max(figure.bytes or 0, reply["bytes"])
        others = [name for name in self.children if name != self.first]
        if self.first in self.children:
            latest = self.figures[self.first].samples[-self.conditions.rounds :]
            self.beside_first |= dict.fromkeys(others, latest)
        self.dismiss(others if self.conditions.shares_device else list(self.children))

    def run(self) -> Figures:
        for name in self.entries:
            if reply := self.attempt(name):
                self.figures[name].answer = reply["answer"]
            is_full = psutil.virtual_memory().available < self.conditions.caps.bytes
            is_last = name == list(self.entries)[-1]
            if is_last or not self.conditions.shares_device or (is_full and name != self.first):
                self.time_rounds()
        if overall := self.figures[self.first].samples:
            for name, samples in self.beside_first.items():
                self.figures[name].drift = statistics.median(samples) / statistics.median(overall)
        return self.figures


def steps(entries: dict[str, Entry], conditions: Conditions, count: int = 1) -> Figures:
    """The time of a warm step, with `count` of them to a sample, and the peak of memory."""
    if count > 1:  # Short samples are cheap, and noise moves them the most.
        conditions = replace(conditions, rounds=conditions.rounds * MORE_ROUNDS_FOR_SHORT_STEPS)
    turns = _Turns(entries, count, conditions)
    try:
        return turns.run()
    finally:
        turns.dismiss(list(entries))


def starts(entries: dict[str, Entry], conditions: Conditions, rounds: int) -> Figures:
    """The time from starting a process until it is warm, or with no warm-up, of its first step.

    Each round begins with an empty cache.
    """
    figures = {name: Figure() for name in entries}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name in [name for name in entries if not figures[name].failure]:
                start = time.perf_counter()
                try:
                    child = _start(entries[name], conditions.caps, TORUS_CACHE_DIR=cache)
                    with contextlib.closing(child):
                        reply = child.reply() | {"seconds": time.perf_counter() - start}
                        if entries[name].warm_up == 0:
                            reply = child.ask(1)
                        figures[name].answer = reply.get("answer")
                        figures[name].samples.append(reply["seconds"])
                except Failure as failure:
                    figures[name] = Figure(failure=str(failure))
    return figures


def endurance(entries: dict[str, Entry], conditions: Conditions) -> Figures:
    """One process, whose entries are its stretches of `units` steps."""
    figures = {}
    try:
        with contextlib.closing(_start(next(iter(entries.values())), conditions.caps)) as child:
            child.reply()
            for name, entry in entries.items():
                reply = child.ask(entry.units)
                figures[name] = Figure([reply["seconds"]], bytes=reply["bytes"])
    except Failure as failure:
        return {name: Figure(failure=str(failure)) for name in entries}
    return figures


def _estimate(launches: list[tuple[str, int]], target: str) -> Figure:
    texts = list(dict.fromkeys(text for text, _ in launches))
    # XLA counts nothing for a product that it leaves to cuBLAS.
    with temporarily({"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true"}):
        sources = list(map(_tpu_compiler.Source, texts))
        found = _tpu_compiler.compile_all(sources, _targets.parse(target))
    if refusals := [verdict.refusal for verdict in found if verdict.refusal]:
        return Figure(failure=refusals[0])
    verdicts = dict(zip(texts, found, strict=True))
    peak = max(in_use + verdicts[text].added_bytes for text, in_use in launches)
    if target != "cuda":
        return Figure([sum(verdicts[text].cycles for text, _ in launches)], bytes=peak)

    from benchmarks import gpu_costs

    costs = {text: gpu_costs.of(verdict.optimized) for text, verdict in verdicts.items()}
    flops, traffic = map(sum, zip(*(costs[text] for text, _ in launches), strict=True))
    return Figure([flops], bytes=peak, traffic=traffic)


def estimates(entries: dict[str, Entry], conditions: Conditions, target: str) -> Figures:
    """A compiler's own estimates for the programs of a step, which are compiled and not run."""
    figures = {}
    for name, entry in entries.items():
        try:
            with contextlib.closing(_start(entry, conditions.caps)) as child:
                launches = child.reply()["answer"]
            figures[name] = _estimate(launches, target)
        except (Failure, RuntimeError) as failure:
            cause = str(failure).rpartition("Error: ")[2]
            figures[name] = Figure(failure=" ".join(cause.split())[:200])
    return figures
