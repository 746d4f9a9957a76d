"""Runs programs on every rank: `python -m ranks FOLDER [--threads N] module.function ...`.

A program takes its device. A suffix such as `+compiled` sets that argument, and `+cpu` gives it the
CPU. Each rank writes what each program returned, or its traceback, to FOLDER/<rank>.json.
"""

import argparse
import faulthandler
import functools
import importlib
import json
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=int(os.environ.get("RANKS_TIMEOUT", 120)))


def run_all(programs, folder, device):
    outcomes = {}
    for name, program in programs.items():
        try:
            outcomes[name] = {"result": program(device)}
            torch.tpu.synchronize()
        except BaseException:
            outcomes[name] = {"error": traceback.format_exc()}
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        if "error" in outcomes[name]:
            print(outcomes[name]["error"], flush=True)
            os._exit(1)  # The others would wait for this rank.
        dist.barrier()
    dist.destroy_process_group()


def as_process(programs, folder):
    torch.tpu.set_device(device := f"tpu:{os.environ['LOCAL_RANK']}")
    dist.init_process_group(timeout=TIMEOUT, device_id=torch.device(device))
    run_all(programs, folder, device)


def as_threads(programs, folder, count):
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    _install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store = dist.HashStore()

    def rank(index):
        torch.tpu.set_device(index)
        torch.autograd.set_multithreading_enabled(False)
        dist.init_process_group("tpu", store=store, rank=index, world_size=count, timeout=TIMEOUT)
        run_all(programs, folder, f"tpu:{index}")

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(rank, range(count)))


def find(name):
    path, *flags = name.split("+")
    module, function = path.split(".")
    program = getattr(importlib.import_module(f"ranks.{module}"), function)
    if flags == ["cpu"]:
        return lambda _: program("cpu")
    return functools.partial(program, **dict.fromkeys(flags, True))


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--threads", type=int)
parser.add_argument("programs", nargs="+")
options = parser.parse_args()
faulthandler.enable()
found = {name: find(name) for name in options.programs}
if options.threads:
    as_threads(found, options.folder, options.threads)
else:
    as_process(found, options.folder)
