"""From a script or a function to its plans."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch_torus import _C, _platforms, _targets, _tpu_compiler
from torch_torus._planner import analysis
from torch_torus._planner.record import Failure, PlanError, Record, Request
from torch_torus._planner.report import Plan
from torch_torus._targets import Target

DEFAULT_STEPS = 4
DEFAULT_TIMEOUT = 600.0

_TORCHRUN = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def _environment(target: Target, under_launcher: bool) -> dict[str, str]:
    dropped = {*_TORCHRUN, "TORUS_CPU_DEVICES", "TORCH_DEVICE_BACKEND_AUTOLOAD"}
    environ = {name: value for name, value in os.environ.items() if name not in dropped}
    # A rehearsal's losses are placeholders, and belong in nobody's dashboard.
    environ |= {"TORUS_PLATFORM": "cpu", "WANDB_MODE": "disabled", "TORUS_REHEARSAL": "1"}
    if "CUDA_VISIBLE_DEVICES" in environ and environ.get("TORUS_CUDA") == "1":
        named = environ["CUDA_VISIBLE_DEVICES"].split(",")
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(named[: target.devices // target.hosts])
    if under_launcher:
        places = 0, 0, 0, target.devices, target.devices // target.hosts
        environ |= dict(zip(_TORCHRUN, map(str, places), strict=True))
        environ |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    return environ


def _play(request: Request, under_launcher: bool) -> Record | Failure:
    with tempfile.TemporaryDirectory(prefix="torus-plan-") as folder:
        Path(folder, "request").write_bytes(pickle.dumps(request))
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "torch_torus._planner.rehearsal", folder],
            env=_environment(request.target, under_launcher),
            stdin=subprocess.DEVNULL,
            stdout=2,  # Ours is for the report.
            start_new_session=True,
        )
        try:
            status = child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With its loaders' workers.
            child.wait()
        if not Path(folder, "answer").exists():
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            return Failure(f"The script's process ended {how}, before its steps were done.")
        answer: Record | Failure = pickle.loads(Path(folder, "answer").read_bytes())
        return answer


def _rehearse(request: Request) -> Record:
    answer = _play(request, under_launcher=request.target.devices > 1)
    if isinstance(answer, Failure) and answer.needs_launcher:
        answer = _play(request, under_launcher=True)
    if isinstance(answer, Failure):
        raise PlanError(answer.message)
    return answer


def rehearse(
    work: bytes,
    names: Sequence[str],
    *,
    steps: int = DEFAULT_STEPS,
    timeout: float = DEFAULT_TIMEOUT,
    compile: bool = True,
    save_cache: Path | None = None,
    search_path: Sequence[str] = (),
) -> Iterator[tuple[Record, list[_tpu_compiler.Verdict] | None, Target]]:
    """See `Request` for `work`. All that can be refused is, before anything is run.

    Where the TPU compiler cannot be run, there are no verdicts for TPUs.
    """
    targets = [_targets.parse(name) for name in names]
    if not targets:
        raise ValueError("A plan needs a target.")
    if steps < 1 or not timeout > 0:
        raise ValueError(
            f"The steps and the timeout must be positive, but are {steps} and {timeout}."
        )
    if save_cache is not None:
        if not compile:
            raise ValueError("With nothing compiled, there is no cache to save.")
        save_cache = save_cache.absolute()
        save_cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=save_cache).close()
    compiled = targets if compile else []
    if any(target.generation == "cuda" for target in compiled):
        _platforms.cuda("jax-cuda13-pjrt")  # Its build compiles with no GPU.
    if any(target.is_tpu for target in compiled) and (obstacle := _tpu_compiler.obstacle()):
        compiled = [target for target in compiled if not target.is_tpu]
        unsaved = " and no cache is saved" if save_cache else ""
        logging.getLogger("torch_torus").warning(
            f"Torus: nothing is compiled for a TPU, so the figures are Torus's own estimates"
            f"{unsaved}. {obstacle}"
        )

    for target in targets:
        request = Request(work, target, steps, timeout, list(search_path), _C.chosen_precision())
        record = _rehearse(request)
        sources = [_tpu_compiler.Source(x.labelled, x.options, x.text) for x in record.programs]
        verdicts = (
            _tpu_compiler.compile_all(sources, target, save_cache) if target in compiled else None
        )
        yield record, verdicts, target


def make_plans(work: bytes, names: Sequence[str], **settings: Any) -> list[Plan]:
    return [analysis.analyse(*rehearsed) for rehearsed in rehearse(work, names, **settings)]
