"""The table, as Markdown, and the README's chart."""

from pathlib import Path

from benchmarks.measures import Figure, Figures
from benchmarks.rows import EVERY_PEER, GPU_PEERS, PEERS, TIMED, Row, Target

_SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "million": 1e-6, "trillion": 1e-12}
Results = dict[str, tuple[Row, Figures]]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _markdown(header: list[str], lines: list[list[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def cell(row: Row, figure: Figure | None) -> str:
    if figure is None or not figure.samples:
        return "fails" if figure else ""
    text = _number(figure.median * _SCALES[row.unit.split()[0]])
    return f"{text} ±{figure.spread:.0%}" if len(figure.samples) > 1 else text


def _amounts(target: Target, figures: Figures) -> list[float] | None:
    def amount(name: str) -> float | None:
        if name == EVERY_PEER:
            return min(filter(None, map(amount, PEERS + GPU_PEERS)), default=None)
        if name not in figures or not figures[name].samples:
            return None
        figure = figures[name]
        return {"time": figure.median, "memory": figure.bytes, "traffic": figure.traffic}[target.of]

    subject, other = amount(target.subject), amount(target.other)
    return [subject, other] if subject and other else None


def _verdict(name: str, target: Target, figures: Figures) -> list[str]:
    compared = f"{target.subject} / {target.other}{'' if target.of == 'time' else ', ' + target.of}"
    if (amounts := _amounts(target, figures)) is None:
        return [name, compared, "no figure", f"{target.bound:.2f}", ""]
    if target.of != "time":
        compared += f" ({' / '.join(_number(size / 2**30) for size in amounts)} GiB)"
    ratio = amounts[0] / amounts[1]
    met = "yes" if ratio <= target.bound else "**no**"
    return [name, compared, f"{ratio:.2f}", f"{target.bound:.2f}", met]


def tables(results: Results) -> str:
    wide = {name: result for name, result in results.items() if "Inductor" in result[0].entries}
    columns = [name for name in TIMED if any(name in figures for _, figures in wide.values())]
    times, others, verdicts, failures = [], [], [], []
    for name, (row, figures) in results.items():
        if name in wide:
            times.append([name, row.unit, *(cell(row, figures.get(who)) for who in columns)])
        rest = [who for who in figures if name not in wide or who not in columns]
        if rest:
            listed = "; ".join(f"{who}: {cell(row, figures[who])}" for who in rest)
            others.append([name, row.unit, listed])
        verdicts += [_verdict(name, target, figures) for target in row.targets]
        failures += [f"- {name}, {who}: {f.failure}" for who, f in figures.items() if f.failure]
    parts = [
        times and _markdown(["Row", "Unit", *columns], times),
        others and _markdown(["Row", "Unit", "Figures"], others),
        _markdown(["Row", "Ratio", "Measured", "Aim: at most", "Met"], verdicts),
        "\n".join(failures),
    ]
    return "\n\n".join(filter(None, parts))


def draw_chart(results: Results, title: str, path: Path) -> None:
    from matplotlib import pyplot

    labels = {"compiled": "Torus, compiled", "XLA lazy": "torch-xla", "JAX": "JAX, by hand"}
    shown = ["Torus", "compiled", "PyTorch", "Inductor", "XLA lazy", "torchax", "JAX"]
    panels = {
        name: results[name]
        for name in ("dispatch", "mlp", "distilgpt2", "smollm2", "resnet18", "generate")
        if name in results
    }
    if not panels:
        return
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torus", "font.size": 9})
    chart, grid = pyplot.subplots(2, 3, figsize=(10, 4.4), sharey=True, layout="constrained")
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    for axes, (name, (row, figures)) in zip(grid.flat, panels.items(), strict=False):
        found = [figures.get(who, Figure()) for who in shown]
        bars = axes.barh(
            [labels.get(who, who) for who in shown],
            [figure.median if figure.samples else 0 for figure in found],
            color=["#1f6feb"] * 2 + ["#9aa4af"] * (len(shown) - 2),
        )
        axes.bar_label(bars, [cell(row, figure).split(" ")[0] for figure in found], padding=2)
        axes.set(title=f"{name}, {row.unit}", xticks=[], xmargin=0.2)
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.suptitle(title)
    chart.savefig(path, metadata={"Date": None})
