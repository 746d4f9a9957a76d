"""Asks the real TPU compiler, which needs no chip, what it makes of our programs.

For the targets "cpu" and "cuda", XLA's own compilers answer the same questions.
"""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from torch_torus import _C, _h100, _libtpu, _platforms, _targets
from torch_torus._targets import Target

_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LOG_DIR": "disabled",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# The largest int64 stands for no estimate, as for a gather that the SparseCore runs.
_CYCLES = re.compile(rb'"estimated_cycles":"(\d{1,18})"')
_CUSTOM_CALLS = re.compile(rb"tpu_custom_call|SparseDenseMatmul|sparsecore")
_MOST_THREADS = 8


@dataclass(frozen=True)
class Source:
    text: str
    """What the compiler gets."""
    options: bytes = b""
    """Its own compile options, encoded."""
    key_text: str = ""
    """The same without names and lines, if it is to be saved."""


@dataclass(frozen=True)
class Verdict:
    """The compiler's complaint, or else its own estimates for one run."""

    refusal: str | None = None
    cycles: int = 0
    added_bytes: int = 0
    """What the run takes besides its arguments."""
    temporary_bytes: int = 0
    """The same without its outputs."""
    compile_seconds: float = 0
    kernels: frozenset[str] = frozenset()
    """Which of Mosaic's and the SparseCore's calls the result has."""
    optimized: bytes = b""
    """The result as a serialized HLO module, for the target "cuda"."""


def _without_network() -> list[str]:
    """Off Google Cloud, libtpu calls the metadata server."""
    command = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    problem = "there is no `unshare` (from util-linux)"
    if shutil.which("unshare"):
        trial = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
        if trial.returncode == 0:
            return command
        problem = " ".join(trial.stderr.split())
    raise RuntimeError(
        f"The TPU compiler is only loaded where it has no network, but {problem}. Allow user "
        "namespaces (sysctl kernel.unprivileged_userns_clone=1, and on Ubuntu "
        "kernel.apparmor_restrict_unprivileged_userns=0), or run as root."
    )


def obstacle() -> str | None:
    """Why the TPU compiler cannot be run here, in one line."""
    try:
        _platforms.find_libtpu()
        _without_network()
    except RuntimeError as error:
        return str(error)
    return None


def compile_all(
    sources: Sequence[Source], target: Target, cache: Path | None = None
) -> list[Verdict]:
    """In a child process. Saves the executables in `cache`, if that is given."""
    command, environ = [sys.executable, "-P", "-m", __name__], dict(os.environ)
    if target.is_tpu:
        _platforms.find_libtpu()  # Here, its absence is not buried in the child's traceback.
        command = [*_without_network(), *command]
        flags = _libtpu.flags(environ, has_peers=target.devices > 1)
        environ |= _OFFLINE | {"LIBTPU_INIT_ARGS": flags}
    with tempfile.TemporaryDirectory(prefix="torus-") as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((list(sources), target, cache)))
        with Path(folder, "log").open("w+", errors="replace") as log:
            progress = sys.stderr.isatty() if sys.stderr else False
            child = subprocess.run(
                [*command, str(job)],
                env=environ,
                stdout=2 if progress else log,
                stderr=log,
                check=False,
            )
            if child.returncode != 0:
                log.seek(0)
                raise RuntimeError(
                    f"The compiler for {target.name} ended with {child.returncode}:\n"
                    f"{log.read()[-2000:]}"
                )
        found: list[Verdict] = pickle.loads(job.read_bytes())
    return found


def verdicts(programs: list[Path], targets: list[str]) -> list[Verdict]:
    """For each target in turn, those of all the StableHLO files."""
    sources = [Source(path.read_text()) for path in programs]
    return [
        replace(found, refusal=f"{path} for {name}: {found.refusal}") if found.refusal else found
        for name in targets
        for path, found in zip(programs, compile_all(sources, _targets.parse(name)), strict=True)
    ]


def refusals(programs: list[Path], targets: list[str]) -> list[str]:
    return [verdict.refusal for verdict in verdicts(programs, targets) if verdict.refusal]


def _open(target: Target) -> tuple[_platforms.Platform, _C.TargetCompiler]:
    options: _platforms.Options
    if target.generation == "cuda":
        platform, topology = _platforms.cuda(), "gpu"
        options = {"target_config": _h100.TARGET_CONFIG, "topology": f"1x1x{target.devices}"}
    elif not target.is_tpu:
        platform = _platforms.cpu(target.devices)
        options, topology = platform.client_options, ""
    else:
        if Path("/proc/net/route").read_text().splitlines()[1:]:
            sys.exit("libtpu must not be loaded where it can reach a network")
        platform = _platforms.Platform("tpu", _platforms.find_libtpu())
        # A program for one chip is the same in any slice, and libtpu's smallest has four.
        shape = target.topology if target.chips > 1 else "2x2x1"[: 2 * len(target.shape) - 1]
        topology = f"{'tpu7x' if target.generation == 'v7' else target.generation}:{shape}"
        options = {"chip_config_name": "megacore"} if target.generation in ("v4", "v5p") else {}
    os.environ.update(_platforms.startup_variables(platform))
    plugin = os.fsencode(platform.plugin)
    return platform, _C.TargetCompiler(plugin, topology, options, platform.xla_flags)


def _compile_here(sources: list[Source], target: Target, cache: Path | None) -> list[Verdict]:
    platform, compiler = _open(target)
    if cache is not None:
        compiler.save_to(os.fsencode(cache), os.fsencode(_platforms.identity(platform)))

    def judge(source: Source) -> Verdict:
        start = time.perf_counter()
        try:
            optimized, temporary, added = compiler.compile(
                source.text, source.options, source.key_text
            )
        except RuntimeError as error:
            return Verdict(str(error)[:500])
        cycles = sum(map(int, _CYCLES.findall(optimized)))
        kernels = frozenset(name.decode() for name in _CUSTOM_CALLS.findall(optimized))
        kept = optimized if target.generation == "cuda" else b""
        return Verdict(None, cycles, added, temporary, time.perf_counter() - start, kernels, kept)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        done = pool.map(judge, sources)
        title = f"Compiling for {target.name}"
        return list(tqdm(done, title, len(sources), leave=False, file=sys.stdout, disable=None))


if __name__ == "__main__":
    from torch_torus import _tpu_compiler  # So that verdicts are pickled under their true name.

    _job = Path(sys.argv[1])
    _job.write_bytes(pickle.dumps(_tpu_compiler._compile_here(*pickle.loads(_job.read_bytes()))))
