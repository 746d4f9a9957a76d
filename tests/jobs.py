"""Starts the programs of `ranks` as a job, and collects what each rank returned."""

import json
import os
import subprocess
import sys

import pytest
import sweep
from support import TESTS, WITH_TESTS

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def processes(count):
    return [*TORCHRUN, "--standalone", f"--nproc-per-node={count}"]


def two_hosts(count):
    master = ["--master-addr=10.0.0.1", "--node-rank={node}"]
    return [
        TESTS / "ranks/two_hosts",
        *TORCHRUN,
        "--nnodes=2",
        f"--nproc-per-node={count}",
        *master,
    ]


def run(launcher, folder, *arguments, **environ):
    # The code generator's optimizations would take most of the time, on every rank.
    environ = {"PYTHONPATH": WITH_TESTS, "XLA_FLAGS": sweep.QUICK_COMPILES} | environ
    environ["TORUS_DUMP"] = folder / "programs"
    return subprocess.run(
        [*launcher, "-m", "ranks", folder, *arguments],
        env=os.environ | {name: str(value) for name, value in environ.items()},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=1500,
        check=False,
    )


class Job:
    def __init__(self, folder, programs, launcher=None, threads=None, **environ):
        self.folder = folder
        if threads:
            launcher, programs = [sys.executable], [f"--threads={threads}", *programs]
            environ["TORUS_CPU_DEVICES"] = threads
        self._ended = run(launcher, folder, *programs, **environ)
        self._ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]

    def results(self, program):
        """By rank. A job stops at its first failure, so the later programs fail too."""
        outcomes = [rank.get(program, {}) for rank in self._ranks]
        if not outcomes or any("result" not in outcome for outcome in outcomes):
            errors = [each.get("error") for rank in self._ranks for each in rank.values()]
            cause = next(filter(None, errors), self._ended.stdout[-6000:])
            pytest.fail(f"{program} did not end on every rank:\n{cause}", pytrace=False)
        return [outcome["result"] for outcome in outcomes]

    def assert_ended_well(self):
        assert self._ended.returncode == 0, self._ended.stdout[-6000:]
