"""Chooses, from the programs that the cases ran, those that other compilers are given.

A program is a list of calls to fragments, one for each op. Compiling each of them takes libtpu
hours, and what it refuses depends on operations and element types and not on sizes. So one fragment
is kept for each op and set of operations with their element types.

`python -m conformance.programs FOLDER ...` gives those of a sweep to jaxlib and XLA's CUDA plugin.
"""

import hashlib
import re
import sys
from pathlib import Path

import judges
import sweep

from torch_torus import _tpu_compiler

CHECKED = {"float32", "bfloat16", "int64", "padded", "compiled", "compiled-dynamic"}
FLOAT64_BY_DEFINITION = {"float_power"}
BATCH = 200
_FRAGMENT = re.compile(r"^func\.func private @(\w+?)_+\d+(\(.*?^}\n)", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r'"((?:stablehlo|chlo)\.\w+)"')
_MOVES = re.compile(r"\.(reshape|transpose|\w*slice|broadcast_in_dim|constant|pad|return)\"")
_ELEMENT = re.compile(r"tensor<(?:\d+x)*([a-z][\w<]*)")


def _kind(name, text):
    # Every op reads and writes views in the same way as a copy does.
    counted = [line for line in text.split("\n")[1:] if name == "copy" or not _MOVES.search(line)]
    lines = {(*_OPERATION.findall(line), *_ELEMENT.findall(line)[-2:]) for line in counted}
    lines = {line for line in lines if line and "." in line[0]}
    return hashlib.sha256(repr((name, sorted(lines))).encode()).hexdigest()[:12]


def _brings_in_float64(text):
    """Whether it computes in float64 though no tensor that it takes or gives is of that type."""
    parameters, _, results = text.partition("\n")[0].partition("->")
    return "f64" in text and "f64" not in results and not re.search(r"x(complex<)?f64", parameters)


class Collector:
    def __init__(self, dump, kept):
        self.dump, self.kept = dump, kept
        kept.mkdir(exist_ok=True)

    def collect(self, case):
        """Empties the dump, keeps what is new of `case`, and returns the problems found."""
        problems = {}
        _, entry, variant = case.split("/")
        for path in self.dump.glob("*.mlir"):
            for name, text in _FRAGMENT.findall(path.read_text()) if variant in CHECKED else ():
                if (
                    name != "copy"
                    and entry not in FLOAT64_BY_DEFINITION
                    and _brings_in_float64(text)
                ):
                    problems["float64"] = f"{name} brings float64 into a program"
                target = self.kept / f"{name}-{_kind(name, text)}.mlir"
                if not target.exists():
                    target.write_text(f"// {case}\nmodule @torus {{\nfunc.func @main{text}}}\n")
            path.unlink()
        return problems


def _refusals(paths, targets):
    """Some programs make the compiler abort, and are found by halving the list."""
    try:
        return _tpu_compiler.refusals(paths, targets)
    except RuntimeError as error:
        if len(paths) == 1:
            return [f"{paths[0]} ends the compiler: {str(error)[-300:]}"]
    half = len(paths) // 2
    return _refusals(paths[:half], targets) + _refusals(paths[half:], targets)


def compile_for(folder, targets):
    """The compiler's verdict on each program that was kept. A journal lets this resume."""
    journal = folder / f"{'-'.join(targets)}.jsonl"
    verdicts = sweep.read_journal(journal)
    waiting = [path for path in sorted(folder.glob("programs/*")) if path.name not in verdicts]
    for start in range(0, len(waiting), BATCH):
        batch = waiting[start : start + BATCH]
        refusals = _refusals(batch, targets)
        for path in batch:
            own = [text for text in refusals if text.startswith(f"{path} ")]
            verdicts[path.name] = {"case": path.name, "refusals": own}
        sweep.write_journal(journal, verdicts)
    return verdicts


def main(folders):
    complaints = []
    for folder in map(Path, folders):
        paths = sorted(folder.glob("programs/*"))
        if not paths:
            sys.exit(f"{folder} has no programs. Run `make conformance conformance-compile` first.")
        complaints += [f"{x}: {text}" for x in paths if (text := judges.objection(x.read_text()))]
        with judges.cuda_plugin():
            verdicts = compile_for(folder, ["cuda"])
        complaints += [text for verdict in verdicts.values() for text in verdict["refusals"]]
        print(f"{len(verdicts)} programs of {folder} were verified and compiled.", flush=True)
    sys.exit("\n".join(complaints) or 0)


if __name__ == "__main__":
    main(sys.argv[1:])
