"""`python -m benchmarks.worker JOB` holds one contender's step, and times it on request.

It answers in lines of JSON: once it is warm, and then for each count of steps that it is sent.
"""

import importlib
import json
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Timed:
    step: Callable[[], Any]
    """Returns what all contenders must agree on, or None."""
    wait: Callable[[], Any] = lambda: None
    seconds: Callable[[], float] | None = None
    """For a step that times a part of itself."""


def call(reference: list[Any], *arguments: Any) -> Any:
    """`reference` is "module.function" within this package, and its keywords."""
    name, keywords = reference
    module, function = name.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(
        *arguments, **keywords
    )


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def sample(timed: Timed, steps: int) -> dict[str, Any]:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = time.perf_counter()
    for _ in range(steps):
        answer = timed.step()
    timed.wait()
    seconds = timed.seconds() if timed.seconds else (time.perf_counter() - start) / steps
    return {"seconds": seconds, "bytes": resident_bytes("VmHWM"), "answer": answer}


def main(job: dict[str, Any]) -> None:
    # Libraries print, so their output goes to the log.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import torch

    if job["work"] is None:
        return print("{}", file=replies)
    torch.manual_seed(0)
    timed = call(job["front_end"], call(job["work"]))
    answers = [None, *(timed.step() for _ in range(job["warm_up"]))]
    timed.wait()
    print(json.dumps({"answer": answers[-1]}), file=replies)
    for line in sys.stdin:
        print(json.dumps(sample(timed, int(line))), file=replies)
    return None


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
