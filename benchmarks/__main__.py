"""Times Torus beside its peers, and checks that all computed the same answer."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import psutil
import torch

from benchmarks import measures, report, rows
from benchmarks.child import Caps
from torch_torus import _platforms, _tpu_compiler

FORMAT_VERSION = 1


def parse_options(every_row: dict[str, rows.Row]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--rows", nargs="+", choices=list(every_row), metavar="ROW")
    which.add_argument("--tpu-compiler", action="store_true", help="the rows that need libtpu")
    parser.add_argument("--without", nargs="+", choices=rows.TIMED, default=[], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=600, help="cap on one wait for a child")
    memory = psutil.virtual_memory().total / 2**30
    parser.add_argument("--gibibytes", type=float, default=memory * 0.4, help="cap on a child")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    options.rows = options.rows or [
        name for name, row in every_row.items() if row.needs_tpu_compiler == options.tpu_compiler
    ]
    return options


def fatally_wrong(
    figures: measures.Figures, tolerance: float = measures.FLOAT32_TOLERANCE
) -> list[str]:
    """Disqualifies every wrong answer, and returns whose fail the run."""
    # A peer's wrong answer is a result. Without the oracle, it could be ours as well.
    excused = (
        rows.PEERS + rows.GPU_PEERS if figures.get("PyTorch", measures.Figure()).samples else []
    )
    return [who for who in measures.disqualify(figures, tolerance) if who not in excused]


def main() -> None:
    every_row = rows.every_row()
    options = parse_options(every_row)
    needs_tpu_compiler = any(every_row[name].needs_tpu_compiler for name in options.rows)
    if needs_tpu_compiler and (obstacle := _tpu_compiler.obstacle()):
        sys.exit(f"Nothing was measured. {obstacle}")
    platform = _platforms.choose().name
    caps = Caps(options.seconds, options.gibibytes * 2**30)
    conditions = measures.Conditions(options.rounds, caps, shares_device=platform != "tpu")
    setting = f'The "{platform}" platform, {psutil.cpu_count()} cores, torch {torch.__version__}'
    options.folder.mkdir(parents=True, exist_ok=True)

    results: report.Results = {}
    wrong, uncompiled = [], []
    for name in options.rows:
        row = every_row[name]
        entries = {who: entry for who, entry in row.entries.items() if who not in options.without}
        figures = row.measure(entries, conditions) if entries else {}
        results[name] = row, figures
        if row.same_work:
            culprits = fatally_wrong(figures, row.tolerance)
            wrong += [f"{name}: {who} {figures[who].failure}" for who in culprits]
        if row.needs_tpu_compiler:
            uncompiled += [f"{name}: {who}" for who, figure in figures.items() if figure.failure]
        cells = "; ".join(f"{who}: {report.cell(row, figure)}" for who, figure in figures.items())
        print(f"{name}, {row.unit}. {cells}", file=sys.stderr, flush=True)
        saved = {n: {who: asdict(f) for who, f in fs.items()} for n, (_, fs) in results.items()}
        (options.folder / "results.json").write_text(
            json.dumps({"version": FORMAT_VERSION, "setting": setting, "rows": saved}, indent=1)
        )

    print(f"{setting}\n\n{report.tables(results)}")
    report.draw_chart(results, f"{setting}. Shorter is faster.", options.folder / "chart.svg")
    if wrong:
        sys.exit("\n".join(["The answers differ.", *wrong]))
    if uncompiled:
        sys.exit("\n".join(["These were not compiled.", *uncompiled]))


if __name__ == "__main__":
    main()
