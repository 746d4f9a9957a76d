"""Runs every case, and writes `docs/support.md`.

An interrupted run resumes where it was. One that has ended starts afresh the next time.
"""

import argparse
import os
import re
import shutil
import sys
from pathlib import Path

import sweep
import torch

from conformance import cases, expectations, matrix, programs
from torch_torus import _tpu_compiler

TARGETS = ["v5e", "v6e"]


def parse_options():
    parser = argparse.ArgumentParser(prog="make conformance", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for cases: op/add/float32")
    parser.add_argument("--rewritten", action="store_true", help="run OpInfo padded and compiled")
    parser.add_argument("--tpu-compiler", action="store_true", help="give libtpu the programs")
    parser.add_argument("--samples", help="the most samples of each case")
    parser.add_argument("--folder", type=Path, default=Path("build/conformance"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def main():
    options = parse_options()
    if options.tpu_compiler and (obstacle := _tpu_compiler.obstacle()):
        sys.exit(f"Nothing was checked. {obstacle}")
    whole = not (options.only or options.rewritten or options.samples)
    folder = options.folder / ("whole" if whole else "part")
    if (folder / "ended").exists():
        shutil.rmtree(folder)
    known = cases.every_case(["rewritten"]) if options.rewritten else cases.every_case()
    chosen = [case for case in known if re.search(options.only, case)]
    if not chosen:
        sys.exit(f"No case matches {options.only!r}.")
    print(f"Running {len(chosen)} cases. The journal is in {folder}.", flush=True)
    command = [sys.executable, "-m", "conformance.worker", folder, *filter(None, [options.samples])]
    outcomes = sweep.run_all(chosen, command, folder / "journal.jsonl", options.jobs)
    surprises = {case: expectations.surprise(outcome) for case, outcome in outcomes.items()}
    complaints = [f"{case}: {text}" for case, text in surprises.items() if text]
    if whole:
        complaints += [f"No case is covered by {name}" for name in expectations.unused(chosen)]

    for complaint in complaints:
        print(complaint, flush=True)

    refusals, compiled = [], "The TPU compiler was not asked."
    if options.tpu_compiler:
        print("Compiling for the TPU.", flush=True)
        verdicts = programs.compile_for(folder, TARGETS)
        refusals = [text for verdict in verdicts.values() for text in verdict["refusals"]]
        compiled = f"{len(verdicts)} programs compile for {' and '.join(TARGETS)}."
    (folder / "ended").touch()
    if complaints or refusals:
        sys.exit("\n".join([*refusals, f"{len(complaints) + len(refusals)} failures."]))
    print(f"{len(outcomes)} cases are as expected. {compiled}")
    if whole:
        version = torch.__version__.partition("+")[0]
        Path("docs/support.md").write_text(matrix.page(outcomes, torch=version))


if __name__ == "__main__":
    main()
