"""Changes to a model that a TPU would reward, each with an estimate of its gain."""

import collections
import re
from collections.abc import Callable, Iterator

from torch_torus._planner.record import Op, Product, Record
from torch_torus._planner.report import Advice
from torch_torus._planner.timing import Device, Run, rounded_up

_LANES = 128
_SMALLEST_GAIN = 0.005
_MOST_LINES = 3
_ALWAYS_EXACT = re.compile("linalg|solve|cholesky|geqrf|ormqr")


def _head_size(op: Op) -> int | None:
    is_attention = "attention" in op.name and op.products
    return op.products[0].depth if is_attention and op.products[0].depth < _LANES else None


def _gain(
    run: Run, device: Device, seconds: Callable[[Product], float], bytes_kept: float = 1
) -> float:
    """The share of its time that the op loses, if its products take `seconds` instead."""
    traffic = run.op.output_bytes / device.memory_rate
    now = max(device.arithmetic_seconds(run.op, device.tile), traffic)
    then = max(sum(map(seconds, run.op.products)), traffic * bytes_kept)
    return run.seconds * (1 - then / now) if now else 0


def _heads(runs: list[Run], device: Device) -> Iterator[tuple[str, str, int, float]]:
    for run in runs:
        if size := _head_size(run.op):
            text = (
                f"Attention has heads of size {size}, and a head of {_LANES} costs the same. Fewer "
                f"heads of {_LANES} keep the model's width."
            )
            yield "head_size", text, run.place, run.seconds * (1 - size / _LANES)


def _tiles(runs: list[Run], device: Device) -> Iterator[tuple[str, str, int, float]]:
    tile = device.tile
    for run in runs:
        if not run.op.products or _head_size(run.op):
            continue
        largest = max(run.op.products, key=lambda product: product.flops)
        size = min(largest.depth, largest.columns, key=lambda each: each / rounded_up(each, tile))
        filled = size / rounded_up(size, tile)
        if filled < 0.85:
            text = (
                f"A size of {size} fills {filled:.0%} of the matrix unit's tiles, which are {tile} "
                f"wide. {rounded_up(size, tile)} would cost the same."
            )
            yield (
                "tiles",
                text,
                run.place,
                _gain(run, device, lambda each: device.product_seconds(each, 1)),
            )


def _in_one_pass(device: Device) -> Callable[[Product], float]:
    return lambda product: device.product_seconds(product._replace(passes=1), device.tile)


def _passes(runs: list[Run], device: Device) -> Iterator[tuple[str, str, int, float]]:
    for run in runs:
        passes = max((each.passes for each in run.op.products if each.dtype == "f32"), default=1)
        if passes > 1 and not _ALWAYS_EXACT.search(run.op.name):
            text = (
                f"Products in float32 take {passes} passes of the matrix unit. After "
                'torch.set_float32_matmul_precision("medium") they take one, with operands rounded '
                "to bfloat16."
            )
            yield "precision", text, run.place, _gain(run, device, _in_one_pass(device))


def _float32(runs: list[Run], device: Device) -> Iterator[tuple[str, str, int, float]]:
    text = (
        'Products run in float32. Under torch.autocast("tpu") they take bfloat16, which moves half '
        "the bytes, in one pass of the matrix unit."
    )
    in_one_pass = _in_one_pass(device)
    for run in runs:
        if any(product.dtype == "f32" for product in run.op.products):
            operands = run.op.input_bytes / device.memory_rate / 2
            gain = max(_gain(run, device, in_one_pass, 0.5), min(operands, run.seconds / 2))
            yield "bfloat16", text, run.place, gain


def advise(record: Record, runs: list[Run], device: Device) -> list[Advice]:
    if not device.target.is_tpu:
        return []
    gains: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
    for adviser in _heads, _tiles, _passes, _float32:
        for kind, text, place, seconds in adviser(runs, device):
            gains[kind, text][place] = gains[kind, text].get(place, 0) + seconds

    step = sum(run.seconds for run in runs)
    found = []
    for (kind, text), places in gains.items():
        gain = sum(places.values())
        costliest = record.places[max(places, key=places.__getitem__)]
        if gain > _SMALLEST_GAIN * step:
            found.append(Advice(kind, text, costliest.file, costliest.line, gain, gain / step))
    found.sort(key=lambda advice: -advice.gain_seconds)
    counts: collections.Counter[str] = collections.Counter()
    kept = []
    for advice in found:
        counts[advice.kind] += 1
        if counts[advice.kind] <= _MOST_LINES:
            kept.append(advice)
    return kept
