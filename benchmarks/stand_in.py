"""How busy a training loop keeps the stand-in runtime, with 5 ms of device time for each step."""

import json
import os
import subprocess
import sys
import time

import torch
from torch import nn

from torch_torus import _C

STEP_MICROSECONDS, WARM_UP, STEPS, AIM = 5000, 10, 300, 0.9


def measure(reads_loss: bool) -> dict[str, float]:
    layers = [nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 64)]
    model = nn.Sequential(*layers).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, WARM_UP + STEPS)

    def counters_after(steps: int) -> dict[str, int]:
        for _ in range(steps):
            ids = torch.randint(64, (16,)).to("tpu")
            loss = nn.functional.cross_entropy(model(ids), ids)
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if reads_loss:
                loss.item()
        torch.tpu.synchronize()
        return _C.device_attributes(0) | {"now": time.perf_counter_ns()}

    before, after = counters_after(WARM_UP), counters_after(STEPS)
    names = "busy_nanoseconds", "now", "launches", "uploads"
    return {name: (after[name] - before[name]) / STEPS for name in names}


def in_child(reads_loss: bool, launch_microseconds: float) -> dict[str, float]:
    """The stand-in reads its delays as it starts."""
    environ = os.environ | {"STAND_IN_LAUNCH_MICROSECONDS": str(round(launch_microseconds))}
    command = [sys.executable, "-m", "benchmarks.stand_in", str(int(reads_loss))]
    found: dict[str, float] = json.loads(subprocess.check_output(command, env=environ))
    return found


def main() -> None:
    print(
        f"| Loop | Device, ms a step | Uploads a step | Busy (aim {AIM:.0%}) |\n|---|---|---|---|"
    )
    for reads_loss in False, True:
        step = in_child(reads_loss, STEP_MICROSECONDS / in_child(reads_loss, 0)["launches"])
        name = "Reads its loss at each step" if reads_loss else "Reads nothing"
        busy = step["busy_nanoseconds"]
        print(f"| {name} | {busy / 1e6:.1f} | {step['uploads']:.1f} | {busy / step['now']:.0%} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1] == "1")))
    else:
        main()
