"""Plans against published jobs. It prints the table of docs/planning.md."""

import functools
import pickle
from pathlib import Path

import pytest
from published import JOBS, TIMED

from torch_torus._planner import planning, report
from torch_torus._script import Script

SCRIPT = str(Path(__file__).with_name("published_job.py"))


@functools.cache
def plan_of(name):
    work = pickle.dumps(Script(SCRIPT, (name,)))
    return planning.make_plans(work, [JOBS[name].target], steps=2, compile=False)[0]


@pytest.mark.parametrize("name", JOBS)
def test_it_agrees_on_what_fits(name):
    job, plan = JOBS[name], plan_of(name)
    times = ["", "", ""]
    if job.seconds:
        times = [job.seconds, f"{plan.step_seconds:.3g}", f"{plan.step_seconds / job.seconds:.2f}"]
    memory = f"{plan.peak_bytes / 2**30:.1f} of {plan.capacity_bytes / 2**30:.1f}"
    cells = (
        name,
        f"`{job.target}`",
        *times,
        memory,
        f"{report.answer(plan)}, {'yes' if job.fits else 'no'}",
    )
    print(f"\n| {' | '.join(map(str, cells))} |")
    assert plan.fits == job.fits


def test_at_least_8_of_the_11_step_times_are_within_a_quarter():
    errors = [abs(plan_of(name).step_seconds / job.seconds - 1) for name, job in TIMED.items()]
    assert len(errors) == 11 and sum(error <= 0.25 for error in errors) >= 8
