"""Asks the real TPU compiler, which needs no chip, whether it accepts our programs."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_torus import _C, _platforms

TOPOLOGIES = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}

_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LOG_DIR": "disabled",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def refusals(programs: list[Path], targets: list[str]) -> list[str]:
    """Compiles each StableHLO file for each target, and returns the compiler's complaints.

    Off Google Cloud, libtpu calls the metadata server, so it is loaded only in a child process
    that has no network.
    """
    isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    child = subprocess.run(
        [*isolate, sys.executable, "-m", __name__],
        input=json.dumps({"programs": [str(path) for path in programs], "targets": targets}),
        env=os.environ | _OFFLINE,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        raise RuntimeError(
            f"The TPU compiler ended with {child.returncode}:\n{child.stderr[-2000:]}"
        )
    return list(json.loads(child.stdout.splitlines()[-1]))


def _compile_all(programs: list[str], targets: list[str]) -> list[str]:
    libtpu = str(_platforms.find_libtpu())
    topologies = {target: _C.Topology(libtpu, TOPOLOGIES[target]) for target in targets}

    def complaint(job: tuple[str, str]) -> str | None:
        program, target = job
        try:
            topologies[target].check(Path(program).read_text(), _platforms.XLA_FLAGS)
        except RuntimeError as error:
            return f"{program} for {target}: {str(error)[:500]}"
        return None

    jobs = [(program, target) for program in programs for target in targets]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [text for text in pool.map(complaint, jobs) if text is not None]


if __name__ == "__main__":
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        sys.exit("libtpu must not be loaded where it can reach a network")
    print(json.dumps(_compile_all(**json.load(sys.stdin))))
