"""The rows of the table, and the ratios that Torus aims at in each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from benchmarks import contenders, measures, serving
from benchmarks.measures import Conditions, Entry, Figures

PEERS = ["PyTorch", "Inductor", "XLA lazy", "XLA eager", "torchax", "JAX", "JAX, same XLA"]
GPU_PEERS = ["PyTorch CUDA", "Inductor CUDA"]
TIMED = ["Torus", "strict", "compiled", *PEERS, *GPU_PEERS]
OWN_DEVICES = ["Torus", "PyTorch", "PyTorch CUDA"]
EVERY_PEER = "the best peer"


@dataclass(frozen=True)
class Target:
    """`subject` takes at most `bound` times what `other` takes."""

    subject: str
    other: str
    bound: float
    of: Literal["time", "memory", "traffic"] = "time"


@dataclass(frozen=True)
class Row:
    unit: str
    measure: Callable[[dict[str, Entry], Conditions], Figures]
    entries: dict[str, Entry | None]
    targets: list[Target]
    same_work: bool = True
    needs_tpu_compiler: bool = False
    tolerance: float = measures.FLOAT32_TOLERANCE


def every_row() -> dict[str, Row]:
    everyone = contenders.everyone()
    has_gpu = GPU_PEERS[0] in everyone
    pytorch, inductor = GPU_PEERS if has_gpu else ["PyTorch", "Inductor"]

    def entry(contender: str, work: str, units: int = 1, /, **sizes: Any) -> Entry:
        return Entry(everyone[contender], (f"workloads.{work}", sizes), units)

    def timed(work: str, unit: str, count: int, targets: list[Target], units: int = 1) -> Row:
        entries = {name: entry(name, work, units) for name in TIMED if name in everyone}
        return Row(unit, partial(measures.steps, count=count), entries, targets)

    def training(work: str, *more: Target) -> Row:
        targets = [
            Target("Torus", "XLA lazy", 1),
            Target("Torus", pytorch, 1),
            Target("Torus", inductor, 1),
            Target("Torus", "JAX, same XLA", 1.1),
            Target("Torus", "compiled", 1.15),
        ]
        if not has_gpu:  # Only the host's memory is measured.
            targets.append(Target("Torus", "PyTorch", 1.1, of="memory"))
        return timed(work, "ms a step", 1, [*targets, *more])

    def duel(work: str, unit: str, count: int, **sizes: Any) -> Row:
        entries = {name: entry(name, work, **sizes) for name in OWN_DEVICES if name in everyone}
        measure = partial(measures.steps, count=count)
        return Row(unit, measure, entries, [Target("Torus", pytorch, 1)])

    def from_cold(work: str, unit: str, steps: int, targets: list[Target]) -> Row:
        names = dict.fromkeys(name for each in targets for name in (each.subject, each.other))
        entries = {
            name: replace(entry(name if name in everyone else "Torus", work), warm_up=steps)
            for name in names
        }
        return Row(unit, partial(measures.starts, rounds=3), entries, targets)

    def scaling(unit: str, count: int, small: Entry, large: Entry) -> Row:
        measure = partial(measures.steps, count=count)
        return Row(unit, measure, {"1x": small, "10x": large}, [Target("10x", "1x", 1.2)], False)

    def among(**others: int) -> Entry:
        crowded = replace(everyone["Torus"], front_end="torch_steps.torus_among", keywords=others)
        return Entry(crowded, ("workloads.dispatch", {}), 300)

    def estimated(target: str, work: str, **sizes: Any) -> Row:
        names = {
            "Torus": "Torus's programs",
            "compiled": "compiled programs",
            "JAX": "JAX's program",
        }
        entries = {name: entry(names[name], "shapes_of", name=work, **sizes) for name in names}
        measure = partial(measures.estimates, target=target)
        bounds = {"compiled": 1.05, "Torus": 1.2 if target == "cuda" else 1.25}
        targets = [Target(name, "JAX", bound) for name, bound in bounds.items()]
        targets += [replace(each, of="memory") for each in targets]
        if target != "cuda":
            return Row("million cycles", measure, entries, targets, needs_tpu_compiler=True)
        targets += [Target(name, "JAX", bound, of="traffic") for name, bound in bounds.items()]
        return Row("trillion FLOPs", measure, entries, targets)

    def large(work: str, **sizes: Any) -> Row:
        names = [pytorch, inductor, "Torus", "compiled", "JAX, same XLA"]
        entries = {name: entry(name, "in_bfloat16", name=work, **sizes) for name in names}
        targets = [
            Target("Torus", pytorch, 1),
            Target("compiled", inductor, 1),
            Target("Torus", "JAX, same XLA", 1.2),
            Target("compiled", "JAX, same XLA", 1.05),
        ]
        measure = partial(measures.steps, count=1)
        return Row("ms a step", measure, entries, targets, tolerance=measures.BFLOAT16_TOLERANCE)

    def only_on_a_gpu() -> dict[str, Row]:
        return {
            "llama-1b": large("llama_1b"),
            "resnet50": large("resnet50"),
            "resnet50-nhwc": large("resnet50", channels_last=True),
        }

    def served(dtype: str, clients: int) -> Row:
        ours, *peers = serving.CONTENDERS
        targets = [Target(ours, peer, 1.1 if clients == 1 else 1) for peer in peers]
        measure = partial(serving.measure, dtype=dtype, part=clients)
        return Row("ms a token", measure, dict.fromkeys(serving.CONTENDERS), targets)

    as_jax = [Target("compiled", "JAX, same XLA", 1.05)]
    generate = timed(
        "generate",
        "ms a token",
        1,
        [
            Target("Torus", pytorch, 1),
            Target("Torus", "compiled", 1.5),
            Target("compiled", "one pass", 1.25),
            Target("compiled", EVERY_PEER, 1),
        ],
    )
    generate.entries["one pass"] = entry("one pass", "generate")
    autocast = {
        f"{name}-bf16": replace(
            duel("under_autocast", "ms a step", 1, name=name),
            tolerance=measures.BFLOAT16_TOLERANCE,
        )
        for name in ("distilgpt2", "smollm2", "resnet18")
    }
    return {
        "dispatch": timed(
            "dispatch",
            "µs an op",
            50,
            [
                Target("Torus", pytorch, 1),
                Target("Torus", "XLA lazy", 1 / 2),
                Target("strict", "XLA eager", 1 / 1.5),
            ],
            units=300,
        ),
        "elementwise": timed("elementwise", "ms a step", 5, [Target("Torus", pytorch, 1 / 3)]),
        "mlp": timed(
            "mlp",
            "ms a step",
            100,
            [
                Target("Torus", pytorch, 0.7),
                Target("Torus", "XLA lazy", 1 / 3),
                Target("Torus", "strict", 1 / 3),
            ],
        ),
        "distilgpt2": training("distilgpt2", *as_jax),
        "smollm2": training("smollm2", *as_jax),
        "resnet18": training("resnet18"),
        **autocast,
        **(only_on_a_gpu() if has_gpu else {}),
        **{f"linear-{n}": duel("linear", "ms a pass", 3, rows=n) for n in (1, 2, 4, 16)},
        "generate": generate,
        "generate-8": duel("generate", "ms a token", 1, batch=8),
        **{f"serve-{n}": served("float32", n) for n in serving.CLIENTS},
        **{f"serve-{n}-bf16": served("bfloat16", n) for n in serving.CLIENTS},
        "serve-warm-up": Row(
            "s",
            partial(serving.measure, dtype="bfloat16", part="start"),
            dict.fromkeys(["cold", "warm"]),
            [],
        ),
        "start": from_cold(
            "distilgpt2",
            "s",
            10,
            [
                Target("cold", pytorch, 1.5),
                Target("cold", "XLA lazy", 1),
                Target("warm", pytorch, 1.5),
            ],
        ),
        "start-generate": from_cold("generate", "s", 1, [Target("cold", pytorch, 2)]),
        "first-rnn": from_cold("rnn", "ms", 0, [Target("cold", pytorch, 5)]),
        "import": Row(
            "s",
            partial(measures.starts, rounds=15),
            {name: Entry(everyone[name], None) for name in ("Torus", "PyTorch")},
            [Target("Torus", "PyTorch", 1.05)],
        ),
        "record": Row(
            "ms a step",
            partial(measures.steps, count=5),
            {"Torus": entry("recording", "tiny_llama"), "PyTorch": entry("PyTorch", "tiny_llama")},
            [Target("Torus", "PyTorch", 1.5)],
        ),
        "dispatch-cuda": Row(
            "µs an op",
            partial(measures.steps, count=100),
            {name: entry(name, "dispatch", 300) for name in ("Torus", "as CUDA")},
            [Target("as CUDA", "Torus", 1.1)],
        ),
        "more-ops": scaling(
            "µs an op", 50, *(entry("Torus", "dispatch", ops, ops=ops) for ops in (300, 3000))
        ),
        "more-layers": scaling(
            "ms a layer", 2, *(entry("recording", "tiny_llama", n, layers=n) for n in (16, 160))
        ),
        "more-tensors": scaling("µs an op", 100, among(tensors=10_000), among(tensors=100_000)),
        "more-programs": scaling("µs an op", 100, among(programs=100), among(programs=1000)),
        "more-rows": scaling(
            "µs a step", 100, *(entry("Torus", "row_update", rows=n) for n in (50_000, 500_000))
        ),
        "more-steps": Row(
            "ms a step",
            measures.endurance,
            {"1x": entry("Torus", "mlp", 10_000), "10x": entry("Torus", "mlp", 90_000)},
            [Target("10x", "1x", 1.01, of="memory")],
        ),
        "llama-1b-h100": estimated("cuda", "llama_1b"),
        "resnet50-h100": estimated("cuda", "resnet50"),
        "resnet50-nhwc-h100": estimated("cuda", "resnet50", channels_last=True),
        "llama-1b-v6e": estimated("v6e", "llama_1b"),
        "resnet50-v6e": estimated("v6e", "resnet50"),
    }
