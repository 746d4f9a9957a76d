"""Stands in for `gcloud compute`. A worker is a folder in $CLOUD, with real processes."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

CLOUD = Path(os.environ["CLOUD"])
STATES = CLOUD / "states"
HOMES = [CLOUD / "0", CLOUD / "1"]


def create(_):
    for home in HOMES:
        home.mkdir()
    STATES.write_text("WAITING_FOR_RESOURCES ACTIVE")


def describe(_):
    if not STATES.exists():
        sys.exit("ERROR: NOT_FOUND")
    if (CLOUD / "preempt").exists() and any(HOMES[0].glob("torus/*/status")):
        (CLOUD / "preempt").unlink()
        STATES.write_text("ACTIVE SUSPENDED")
    now, *later = STATES.read_text().split()
    STATES.write_text(" ".join(later) or now)
    print(now)


def delete(_):
    """A machine's processes end with it."""
    while running := [
        each
        for each in psutil.process_iter(["cwd"])
        if each.info["cwd"] and any(map(Path(each.info["cwd"]).is_relative_to, HOMES))
    ]:
        for each in running:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    for home in HOMES:
        shutil.rmtree(home)
    STATES.unlink()


def scp(arguments):
    *files, destination = arguments.names
    for home in HOMES:
        for file in files:
            shutil.copy(file, home / destination.partition(":")[2])


def ssh(arguments):
    if "tail" in arguments.command and (CLOUD / "hang up").exists():
        (CLOUD / "hang up").unlink()
        return 255
    environ = json.loads((CLOUD / "environ.json").read_text())
    workers = [
        subprocess.Popen(
            ["bash", "-c", arguments.command], cwd=home, env=environ | {"TPU_WORKER_ID": home.name}
        )
        for home in HOMES
        if arguments.worker in ("all", home.name)
    ]
    return max(worker.wait() for worker in workers)


def policy(verb, *words):
    if verb == "create":
        (CLOUD / words[1]).touch(exist_ok=False)
    elif not (CLOUD / words[0]).exists():
        sys.exit(f"ERROR: Could not fetch resource:\n - The resource '{words[0]}' was not found")


if __name__ == "__main__":
    with (CLOUD / "calls").open("a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    if sys.argv[2] == "resource-policies":
        sys.exit(policy(*sys.argv[3:]))
    parser = argparse.ArgumentParser()
    parser.add_argument("verb")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--worker")
    parser.add_argument("--command")
    given, _ = parser.parse_known_args(sys.argv[sys.argv.index("tpus") + 2 :])
    verbs = {each.__name__: each for each in (create, describe, delete, scp, ssh)}
    sys.exit(verbs[given.verb](given))
