"""Times each workload in all three eager modes beside PyTorch's CPU device, in one run."""

import argparse
import contextlib
import math
import statistics
import sys
import time

import torch
from workloads import WORKLOADS

CONTENDERS = ("cpu", "debug", "strict", "fused")
WARM_UP_STEPS = 3


def running_as(contender):
    return contextlib.nullcontext() if contender == "cpu" else torch.tpu.set_eager_mode(contender)


def measure(workload, rounds):
    """Seconds a step, for each contender and round. Rounds interleave, so that drift hits all."""
    steps, answers = {}, {}
    for contender in CONTENDERS:
        torch.manual_seed(0)
        with running_as(contender):
            steps[contender] = workload("cpu" if contender == "cpu" else "tpu")
            answers[contender] = [steps[contender]() for _ in range(WARM_UP_STEPS)][-1]
    if not all(math.isclose(answer, answers["cpu"], rel_tol=1e-3) for answer in answers.values()):
        sys.exit(f"{workload.__name__}: the answers differ: {answers}")

    seconds = {contender: [] for contender in CONTENDERS}
    for _ in range(rounds):
        for contender, step in steps.items():
            with running_as(contender):
                start = time.perf_counter()
                for _ in range(WORKLOADS[workload]):
                    step()
                torch.tpu.synchronize()
                seconds[contender].append((time.perf_counter() - start) / WORKLOADS[workload])
    return seconds


def main():
    by_name = {workload.__name__: workload for workload in WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    torch.set_float32_matmul_precision("highest")
    print(f"{torch.tpu.get_device_name()}, torch {torch.__version__}, float32 at highest precision")
    print("Milliseconds a step: the median, and half the interquartile range.\n")
    columns = ["work", *CONTENDERS, "strict / fused", "cpu / fused"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    for name in args.rows:
        cells, medians = [name], {}
        for contender, samples in measure(by_name[name], args.rounds).items():
            low, medians[contender], high = statistics.quantiles(samples, n=4)
            spread = float(f"{(high - low) * 500:.2g}")
            cells.append(f"{medians[contender] * 1e3:.4g} ± {spread:g}")
        cells += [f"{medians[peer] / medians['fused']:.2f}" for peer in ("strict", "cpu")]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
