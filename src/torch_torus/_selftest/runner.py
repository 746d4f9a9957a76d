"""Runs the checks in child processes, so that a crash or a hang costs only one of them."""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from _torus_startup import hardware
from torch_torus import _installation, _platforms
from torch_torus._chips import BOUNDS_WITHIN_HOST
from torch_torus._selftest import privacy, worker

FORMAT_VERSION = 1
_COLLECTIVES = "collectives"
_PACKAGES = {_installation.DISTRIBUTION, "torch", "libtpu", "xla-cpu-pjrt", "jax", "jaxlib"}
_LONGEST_DETAIL = 4000

Outcome = tuple[str, str]


class _Child:
    def __init__(self, arguments: Sequence[str], folder: Path) -> None:
        launcher = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
        environ = {name: value for name, value in os.environ.items() if name not in launcher}
        self._log = folder / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", *arguments],
                env=environ | {"TORUS_CACHE_DIR": str(folder / "cache")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def failure(self, timeout: float) -> Outcome:
        status, cause = self.process.poll(), f"It took over {timeout:g} s."
        if status is not None:
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            cause = f"Its process ended {how}."
        output = privacy.scrub(self._log.read_text(errors="replace"))
        return "failed", f"{cause}\n{output[-_LONGEST_DETAIL:]}"

    def close(self) -> None:
        self.process.terminate()  # torchrun passes this on to its ranks.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _until_a_failure(names: Sequence[str], folder: Path, timeout: float) -> Iterator[Outcome]:
    journal = folder / "journal"
    journal.write_text("")
    with contextlib.closing(_Child([worker.__name__, str(journal), *names], folder)) as child:
        for done in range(len(names)):
            deadline = time.monotonic() + timeout
            while True:
                is_over = child.process.poll() is not None or time.monotonic() > deadline
                lines = journal.read_text().split("\n")[:-1]
                if len(lines) > done or is_over:
                    break
                time.sleep(0.02)
            state, detail = json.loads(lines[done]) if len(lines) > done else child.failure(timeout)
            yield state, detail
            if state == "failed":
                return


def _collectives(folder: Path, timeout: float) -> Outcome:
    ranks = 2
    if generation := _platforms.generation():
        sizes = BOUNDS_WITHIN_HOST[generation]
        ranks = max((size for size in sizes if size <= _platforms.devices_on_host()), default=1)
    launch = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with contextlib.closing(_Child([*launch, "-m", f"{__package__}.collectives"], folder)) as child:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if child.process.wait(timeout) == 0:
                return "passed", f"five kinds on {ranks} rank{'s' * (ranks > 1)}"
        return child.failure(timeout)


def _outcomes(names: list[str], folder: Path, timeout: float) -> Generator[Outcome, None, None]:
    waiting = [name for name in names if name != _COLLECTIVES]
    while waiting:
        for outcome in _until_a_failure(tuple(waiting), folder, timeout):
            yield outcome
            if waiting.pop(0) == worker.START and outcome[0] == "failed":
                yield from [("not run", "The device did not start.")] * (len(names) - 1)
                return
    if _COLLECTIVES in names:
        yield _collectives(folder, timeout)


def _chosen(prefixes: Sequence[str]) -> list[str]:
    names = [*worker.CHECKS, _COLLECTIVES]
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in names):
            raise ValueError(f"No check begins with {prefix!r}. They are {', '.join(names)}.")
    return [name for name in names if name.startswith((worker.START, *(prefixes or [""])))]


def _machine() -> dict[str, object]:
    installed = {each.name: each.version for each in metadata.distributions()}
    chips = hardware.find_chips()
    return {
        "versions": {name: installed[name] for name in sorted(_PACKAGES & installed.keys())},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "chips": [chip.generation for chip in chips if chip.node],
        "settings": privacy.settings(),
    }


def run(output: Path, prefixes: Sequence[str], timeout: float) -> int:
    """Prints a line for each check. The file is up to date after each, in case of Ctrl-C."""
    if not timeout > 0:
        raise ValueError(f"The timeout must be positive, but is {timeout}.")
    names = _chosen(prefixes)
    checks: list[dict[str, object]] = []
    report = {"format": "torus-selftest", "version": FORMAT_VERSION, **_machine(), "checks": checks}

    def save() -> None:
        output.write_text(json.dumps(report, indent=1) + "\n")

    save()
    start = time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="torus-selftest-") as folder,
        contextlib.closing(_outcomes(names, Path(folder), timeout)) as outcomes,
    ):
        for name, (state, found) in zip(names, outcomes, strict=True):
            detail = privacy.scrub(found)[: 2 * _LONGEST_DETAIL]
            seconds, start = round(time.monotonic() - start, 1), time.monotonic()
            checks.append({"name": name, "state": state, "seconds": seconds, "detail": detail})
            save()
            print(f"{state:<8} {name:<32} {detail.splitlines()[0]}", flush=True)
    states = [check["state"] for check in checks]
    counts = (f"{states.count(state)} {state}" for state in ("passed", "failed", "not run"))
    print(f"{', '.join(counts)}. Attach {output} to a bug report.")
    return int("failed" in states)
