"""Runs the checks that it is named, and appends each result to a file.

It ends at its first failure, which may have left the device unusable.
"""

import faulthandler
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch

from torch_torus import _C, _doctor, tpu
from torch_torus._selftest import kernels, ops, timings, training
from torch_torus._selftest.compare import Check, NotRunError

START = "start"
_GROUPS = {"ops": ops, "training": training, "kernels": kernels, "timings": timings}
CHECKS: dict[str, Check] = {START: _doctor.describe_runtime} | {
    f"{group}/{name}": check
    for group, module in _GROUPS.items()
    for name, check in module.CHECKS.items()
}


def _outcome(check: Check) -> tuple[str, str]:
    try:
        torch.manual_seed(0)
        tpu.reset_stats()
        found = check()
        tpu.synchronize()
    except NotRunError as reason:
        return "not run", str(reason)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
    return "passed", found


def _main(journal: Path, names: list[str]) -> None:
    faulthandler.enable()
    warnings.simplefilter("ignore")
    # The checks stand for a user's code, whose lines tell one op from another.
    _C.set_library_folders([f"{Path(torch.__file__).parent}/"])
    for name in names:
        state, detail = _outcome(CHECKS[name])
        with journal.open("a") as file:
            print(json.dumps([state, detail]), file=file)
        if state == "failed":
            return


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:])
