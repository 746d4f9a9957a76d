"""Turns a rehearsal and the compiler's verdicts into a plan."""

import bisect
import collections
import re
from collections.abc import Iterable

from torch_torus._cache import readable
from torch_torus._planner import advice, memory, timing
from torch_torus._planner.record import Place, Record, Role
from torch_torus._planner.report import ROLES, Plan, PlannedProgram, Share
from torch_torus._targets import Target
from torch_torus._tpu_compiler import Verdict

_MOST_LINES = 20
_MOST_POINTS = 600
# XLA works values out again when memory is short, so a job may fit a little past our estimate.
_SLACK_OF_ESTIMATE = 1.1
_OUT_OF_MEMORY = re.compile(r"HbmOom|memory space hbm|Out of memory", re.IGNORECASE)
_REMEDIES = {
    "parameters": "Shard the model over more chips with fully_shard, or keep it in bfloat16.",
    "gradients": "Shard the model over more chips with fully_shard, which shards gradients too.",
    "optimizer_state": "Shard the model with fully_shard, or use a leaner optimizer.",
    "activations": "Use a smaller batch with gradient accumulation, or activation checkpointing.",
}


def _shares(amounts: Iterable[tuple[Place, float]]) -> tuple[Share, ...]:
    totals: dict[Place, float] = collections.defaultdict(int)
    for place, amount in amounts:
        totals[place] += amount
    largest = sorted(totals.items(), key=lambda item: -item[1])[:_MOST_LINES]
    return tuple(Share(*place, amount) for place, amount in largest if amount > 0)


def _place_of(run: timing.Run, record: Record) -> Place:
    """A hook in backward, as FSDP2 has, comes from no line."""
    place = record.places[run.place]
    return place if place.line else place._replace(function=run.op.name)


def _timeline(record: Record, usage: memory.Usage) -> dict[str, list[int]]:
    """Each point is the fullest event of its stretch, and `events` has where that stretch ends."""
    totals = list(map(sum, zip(*usage.by_role, strict=True)))
    stride = -(-len(totals) // _MOST_POINTS)
    stretches = [range(len(totals))[at : at + stride] for at in range(0, len(totals), stride)]
    points = [max(stretch, key=totals.__getitem__) for stretch in stretches]
    sizes = {role: [usage.by_role[Role[role.upper()]][point] for point in points] for role in ROLES}
    return {"events": [each.stop for each in stretches], "step_ends": record.step_ends, **sizes}


def _phase(record: Record, event: int) -> str:
    step = bisect.bisect_right(record.step_ends, event) + 1
    if step > len(record.step_ends):
        return "after the last step"
    return f"in step {step}" if step > 1 else "in the set-up or step 1"


def _broken_rule(record: Record) -> str | None:
    for each in record.findings:
        if each.is_error:
            return f"A TPU would refuse {each.op} at {each.file}:{each.line}. {each.text}"
    return None


def _cause(held: dict[str, int], capacity: int, programs: tuple[PlannedProgram, ...]) -> str | None:
    refused = [program for program in programs if program.refusal]
    for program in refused:
        if not _OUT_OF_MEMORY.search(program.refusal or ""):
            return f"The compiler refuses the program {program.name}: {program.refusal}"
    if sum(held.values()) > capacity:
        largest = max(held, key=held.__getitem__)
        return (
            f"It needs {readable(sum(held.values()) - capacity)} more. The largest part is "
            f"{largest.replace('_', ' ')}, with {readable(held[largest])}. {_REMEDIES[largest]}"
        )
    if refused:
        return f"The program {refused[0].name} alone does not fit: {refused[0].refusal}"
    return None


def _basis(target: Target, compiled: bool) -> str:
    if compiled and target.is_tpu:
        return (
            "Temporaries and times are from the TPU compiler's figures, and the times of "
            "collectives from the links' bandwidth."
        )
    temporaries = "from XLA's compiler" if compiled else "Torus's own estimate, with no compiler"
    rates = "the chip's published rates" if target.is_tpu else "round figures, a rough guide only"
    return f"Temporaries are {temporaries}. Times are Torus's own estimate, from {rates}."


def analyse(record: Record, compiled: list[Verdict] | None, target: Target) -> Plan:
    verdicts = compiled or [Verdict()] * len(record.programs)
    device = timing.Device.of(target)
    usage = memory.usage(record, [each.temporary_bytes for each in compiled or record.programs])
    held = {role: usage.by_role[Role[role.upper()]][usage.peak_event] for role in ROLES}
    runs = list(timing.runs_of_last_step(record, verdicts, device))
    seconds = sum(run.seconds for run in runs)
    flops = sum(product.flops for run in runs for product in run.op.products)

    launches = collections.Counter(event.program for event in record.events)
    first_events = {event.program: at for at, event in reversed(list(enumerate(record.events)))}
    first_events.pop(None, None)
    programs = tuple(
        PlannedProgram(each.id, each.name, launches[at], verdict.compile_seconds, verdict.refusal)
        for at, (each, verdict) in enumerate(zip(record.programs, verdicts, strict=True))
    )
    compile_seconds = (
        (
            record.places[place],
            programs[program or 0].compile_seconds / len(record.events[at].places),
        )
        for program, at in first_events.items()
        for place in record.events[at].places
    )
    cause = _cause(held, device.capacity, programs)
    if compiled is None:  # The compiler knows better than the estimate and the rules.
        may_just_fit = (
            usage.peak_of_buffers <= device.capacity
            and sum(held.values()) <= _SLACK_OF_ESTIMATE * device.capacity
        )
        cause = _broken_rule(record) or (None if may_just_fit else cause)
    compiles, host_reads, fallbacks, placeholder_reads = record.lines
    return Plan(
        target=target.name,
        devices=target.devices,
        steps=len(record.step_ends),
        compiled=compiled is not None,
        fits=cause is None,
        cause=cause,
        peak_bytes=sum(held.values()),
        capacity_bytes=device.capacity,
        peak_phase=_phase(record, usage.peak_event),
        memory=held,
        memory_lines=_shares((record.places[at], size) for at, size in usage.holders.items()),
        timeline=_timeline(record, usage),
        step_seconds=seconds,
        collective_seconds=sum(run.seconds for run in runs if run.op.ranks),
        step_flops=flops,
        flop_utilization=flops / (seconds * device.flops) if seconds else 0,
        estimate_basis=_basis(target, compiled is not None),
        costliest_lines=_shares((_place_of(run, record), run.seconds) for run in runs),
        compile_seconds=sum(verdict.compile_seconds for verdict in verdicts),
        programs=programs,
        new_programs_in_last_step=sum(at in record.last_step for at in first_events.values()),
        compiles=compiles,
        compile_lines=_shares(compile_seconds),
        host_reads=host_reads,
        placeholder_reads=placeholder_reads,
        fallbacks=fallbacks,
        findings=record.findings,
        advice=tuple(advice.advise(record, runs, device)),
        notes=tuple(record.notes),
    )
