"""Runs distinct programs, and fails unless mappings and memory level off.

python tests/many_programs.py [--programs 5000] [--room MAPPINGS]
"""

import argparse
import mmap
import os
import sys
from pathlib import Path

import sweep
import torch
from torch import nn

STAGES = 10


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20


def programs_loaded():
    stats = torch.tpu.stats()
    return stats["compiles"] + stats["disk_cache_hits"]


def leave_room_for(count):
    """Takes all but `count` of the mappings at which unloading starts. Shared ones never merge."""
    threshold = int(0.6 * int(Path("/proc/sys/vm/max_map_count").read_text()))
    return [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(threshold - mappings() - count)]


@torch.no_grad()
def run(programs, room):
    """For each stage, the most mappings and the most memory."""
    torch.tpu.dynamic_shapes = False
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).to("tpu")
    shapes = ((batch, length) for length in range(2, sys.maxsize) for batch in range(2, 50))
    layer(torch.ones(1, 1, 8, device="tpu")).cpu()
    filler = leave_room_for(room) if room else []
    for stage in range(1, STAGES + 1):
        peaks = 0, 0
        while programs_loaded() < programs * stage / STAGES:
            for _ in range(5):
                assert layer(torch.randn(*next(shapes), 8).to("tpu")).cpu().isfinite().all()
            peaks = max(peaks[0], mappings() - len(filler)), max(peaks[1], megabytes())
        print(f"{programs_loaded()} programs: {peaks[0]} mappings, {peaks[1]} MiB", flush=True)
        yield peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--room", type=int, help="start unloading after so many more mappings")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", sweep.QUICK_COMPILES)
    stages = list(run(arguments.programs, arguments.room))
    for name, peaks in zip(("mappings", "memory"), zip(*stages, strict=True), strict=True):
        first, second = max(peaks[: STAGES // 2]), max(peaks[STAGES // 2 :])
        if second > 1.15 * first:
            sys.exit(f"The peak of {name} went from {first} to {second} in the second half.")


if __name__ == "__main__":
    main()
