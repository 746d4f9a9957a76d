"""The plan of a vLLM server: its memory, the tokens of cache that fit, and its rates."""

import dataclasses
import functools
import importlib.util
import json
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_torus import _targets
from torch_torus._cache import readable
from torch_torus._planner import analysis, planning, timing
from torch_torus._planner.record import PlanError, Record
from torch_torus._tpu_compiler import Verdict

FORMAT_VERSION = 1
_QUERIES_IN_A_TILE = 64


@dataclass(frozen=True)
class ServingPlan:
    """Bytes are those of one device."""

    target: str
    devices: int
    ranks: int
    compiled: bool
    fits: bool
    cause: str | None
    capacity_bytes: int
    peak_bytes: int
    weight_bytes: int
    cache_bytes: int
    cache_tokens: int
    max_model_len: int
    context: int
    """The tokens that each client is taken to have in the cache."""
    clients: int
    prompt_tokens_per_second: float
    tokens_per_second_for_one: float
    tokens_per_second_for_all: float
    programs: int

    def to_dict(self) -> dict[str, Any]:
        return {"format": "torus-serving-plan", "version": FORMAT_VERSION, **vars(self)}

    def __str__(self) -> str:
        verdict = "does not fit" if not self.fits else "fits" if self.compiled else "should fit"
        lines = [
            f"{self.target}: {verdict}, on {self.ranks} of {self.devices} devices.",
            *([self.cause] if self.cause else []),
            "\nMemory of a device",
            f"{readable(self.weight_bytes):>12}  weights",
            f"{readable(self.cache_bytes):>12}  cache, for {self.cache_tokens:,} tokens",
            f"{readable(self.peak_bytes):>12}  at the peak, of {readable(self.capacity_bytes)}",
        ]
        if self.fits:
            lines += [
                f"\nEstimated tokens a second, at {self.context:,} tokens of context",
                f"{self.tokens_per_second_for_one:>12,.0f}  for one client",
                f"{self.tokens_per_second_for_all:>12,.0f}  for {self.clients} clients together",
                f"{self.prompt_tokens_per_second:>12,.0f}  of prompts",
                "\nThe rates are Torus's own estimates for the device, without the host's time.",
                f"A start needs {self.programs} programs.",
            ]
        return "\n".join(lines)


def _play(*arguments: Any) -> Iterator[None]:
    from torch_torus.vllm import rehearsal

    return rehearsal.play(*arguments)


def _analyse(
    record: Record, verdicts: list[Verdict] | None, target: _targets.Target, facts: dict[str, int]
) -> ServingPlan:
    whole, device = analysis.analyse(record, verdicts, target), timing.Device.of(target)
    token_bytes, prompt = facts.pop("token_bytes"), facts.pop("prompt_tokens")

    def rate(step: int, tokens: int, tokens_read: int) -> float:
        """How often attention loops is data, so it is timed by the cache that it reads."""
        so_far = dataclasses.replace(record, step_ends=record.step_ends[:step])
        runs = timing.runs_of_last_step(so_far, [Verdict()] * len(record.programs), device)
        seconds = sum(run.seconds for run in runs if run.op.name != "torus::paged_attention")
        return tokens / (seconds + device.memory_seconds(tokens_read * token_bytes))

    cause = whole.cause
    if facts["cache_tokens"] < facts["max_model_len"]:
        remedy = "Lower --max-model-len, or use" if facts["cache_tokens"] else "Use"
        cause = (
            f"The cache must hold one request of {facts['max_model_len']:,} tokens. {remedy} "
            "--quantization int8 or more chips."
        )
    clients, context = facts["clients"], facts["context"]
    return ServingPlan(
        target=target.name,
        devices=target.devices,
        compiled=whole.compiled,
        fits=cause is None,
        cause=cause,
        capacity_bytes=whole.capacity_bytes,
        peak_bytes=whole.peak_bytes,
        prompt_tokens_per_second=rate(2, prompt, prompt * context // _QUERIES_IN_A_TILE),
        tokens_per_second_for_one=rate(3, 1, context),
        tokens_per_second_for_all=rate(4, clients, clients * context),
        programs=len(whole.programs),
        **facts,
    )


def make_plans(command: Sequence[str], names: Sequence[str], **settings: Any) -> list[ServingPlan]:
    """`command` is a model and the options of vLLM's engine."""
    if importlib.util.find_spec("vllm") is None:
        raise PlanError("--serve needs vLLM. Run `torus install-vllm`.")
    targets, plans = list(map(_targets.parse, names)), []
    for target in targets:
        if target.hosts > 1:
            raise ValueError(f"A server runs on one host, and {target.name} has {target.hosts}.")
    for target in targets:
        with tempfile.TemporaryDirectory(prefix="torus-plan-") as folder:
            answer = Path(folder, "facts")
            work = functools.partial(_play, command[0], list(command[1:]), target.devices, answer)
            (rehearsed,) = planning.rehearse(pickle.dumps(work), [target.name], steps=4, **settings)
            plans.append(_analyse(*rehearsed, json.loads(answer.read_text())))
    return plans
