"""Runs many cases in worker processes, survives their crashes, and resumes from a journal."""

import json
import os
import queue
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Most of a long test's time goes to compiling programs that run once. These flags turn off the
# code generator's optimizations, and leave XLA's passes on.
QUICK_COMPILES = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
if os.environ.get("TORUS_PLATFORM") == "cuda":
    QUICK_COMPILES = ""  # That plugin aborts on a flag that it does not know.
# The recipes of every signature add up in a worker's memory.
CASES_PER_WORKER = 250


def read_journal(path):
    """The outcomes by case. A last line that an interruption cut short is ignored."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {outcome["case"]: outcome for outcome in map(json.loads, lines)}


def write_journal(path, outcomes):
    path.write_text("".join(json.dumps(outcome) + "\n" for outcome in outcomes.values()))


def serve(run):
    """A worker's loop: a case on each line of the input, and its outcome on a line of output."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        print(json.dumps(run(line.strip())), file=replies, flush=True)


class _Worker:
    def __init__(self, command, environ, log):
        defaults = {"XLA_FLAGS": QUICK_COMPILES, "TORUS_PLATFORM": "cpu", "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            command,
            env=defaults | os.environ | {"TORUS_CACHE_SIZE": "0"} | environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )

    def run(self, case, patience):
        print(case, file=self.process.stdin, flush=True)
        answered = select.select([self.process.stdout], [], [], patience)[0]
        if reply := answered and self.process.stdout.readline():
            return json.loads(reply)
        self.stop()
        cause = f"ended with {self.process.returncode}" if answered else f"took over {patience} s"
        return {"case": case, "problems": {"worker": cause}, "fallbacks": [], "compared": 0}

    def stop(self):
        self.process.kill()
        self.process.wait()


def run_all(cases, command, journal, jobs, environ=None, patience=1800):
    """Runs those of `cases` that `journal` lacks, and returns the outcomes of all of them."""
    journal.parent.mkdir(parents=True, exist_ok=True)
    outcomes = read_journal(journal)
    write_journal(journal, outcomes)
    waiting = queue.SimpleQueue()
    for case in [case for case in cases if case not in outcomes] + [None] * jobs:
        waiting.put(case)

    def work(_):
        worker, served = None, 0
        while (case := waiting.get()) is not None:
            if worker is None or worker.process.poll() is not None:
                worker, served = _Worker(command, environ or {}, log), 0
            outcomes[case] = worker.run(case, patience)
            with journal.open("a") as file:
                file.write(json.dumps(outcomes[case]) + "\n")
            if (served := served + 1) == CASES_PER_WORKER:
                worker.stop()
        if worker is not None:
            worker.stop()

    with journal.with_suffix(".log").open("a") as log, ThreadPoolExecutor(jobs) as pool:
        list(pool.map(work, range(jobs)))
    return {case: outcomes[case] for case in cases}
