"""Where libtpu is absent, commands say so in one line and do the rest, and its checks fail."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest
from support import WITH_TESTS, python

ROOT = Path(__file__).parents[1]
MISSING = "libtpu is not installed"
HIDE = """
import runpy, sys
from torch_torus import _platforms
installed = _platforms._installed
_platforms._installed = lambda *names: None if "libtpu" in names[0] else installed(*names)
"""
ONE_HOST_OF_CHIPS = """
from _torus_startup import hardware
hardware.find_chips = lambda: [hardware.Chip("v6e", "node")] * 4
"""
JOB = """
import torch
model = torch.nn.Linear(16, 2).to("tpu")
optimizer = torch.optim.SGD(model.parameters())
for _ in range(9):
    model(torch.randn(8, 16).to("tpu")).sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{WITH_TESTS}")


def run(code, *arguments, **environ):
    """With libtpu hidden, for the machines that have it."""
    command = python(HIDE + textwrap.dedent(code), **environ)
    command["args"] += arguments
    return subprocess.run(**command, timeout=300, check=False)


def run_module(name, *arguments, before="", **environ):
    return run(f"{before}\nrunpy.run_module({name!r}, run_name='__main__')", *arguments, **environ)


def torus(*arguments, **options):
    return run_module("torch_torus", *arguments, **options)


def notice(result):
    (line,) = result.stderr.splitlines()
    assert MISSING in line
    return line


def test_a_plan_is_made_without_it():
    result = torus("plan", "--target", "v5e,v6e,cpu", "--json", "plan.json", "job.py")
    assert result.returncode == 0 and "own estimates" in notice(result)
    plans = json.loads(Path("plan.json").read_text())
    assert [each["compiled"] for each in plans] == [False, False, True]
    assert all(each["fits"] for each in plans)
    assert result.stdout.count("should fit. The peak is about") == 2
    assert (
        result.stdout.count("Temporaries are Torus's own estimate") == 2
        and "cpu: fits." in result.stdout
    )


def test_a_plan_that_asks_for_no_compiler_does_not_miss_it():
    result = torus("plan", "--target", "v6e", "--no-compile", "job.py")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_cache_that_was_not_saved_is_a_failure_after_the_plan():
    result = torus("plan", "--target", "v6e", "--save-cache", "warm", "job.py")
    assert result.returncode == 2 and "no cache is saved" in notice(result)
    assert "v6e: should fit" in result.stdout and not list(Path("warm").iterdir())


def test_a_function_is_planned_without_it():
    code = """
        import torch
        plan = torch.tpu.plan(lambda: torch.ones(4).to("tpu").exp().cpu(), target="v6e")
        print(plan.fits, plan.compiled)
    """
    result = run(code)
    assert result.stdout == "True False\n" and "own estimates" in notice(result)


def test_a_launch_is_still_held_to_its_plan():
    Path("large.py").write_text(JOB + "    held = torch.randn(1 << 42, device='tpu')")
    launch = ["launch", "--target", "v6e-1", "--plan", "--dry-run"]
    small, large = (torus(*launch, script) for script in ("job.py", "large.py"))
    assert (small.returncode, large.returncode) == (0, 1) and notice(small) == notice(large)
    assert "torch.distributed.run" in small.stdout and "torch.distributed.run" not in large.stdout


@pytest.mark.parametrize("targets", ["v6e", "v6e,cpu"])
def test_warming_fills_the_cache_for_the_other_targets_and_fails(targets):
    result = torus("cache", "warm", "--target", targets, "--widths", "8", TORUS_CACHE_DIR="cache")
    assert result.returncode == 1 and "Nothing was compiled for v6e." in notice(result)
    entries = list(Path().glob("cache/*.torus"))
    assert bool(entries) == result.stdout.startswith("Added") == ("cpu" in targets)


def test_a_wrong_path_to_it_is_an_error():
    result = torus("plan", "--target", "v6e", "job.py", TPU_LIBRARY_PATH="nowhere.so")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "torus: TPU_LIBRARY_PATH is 'nowhere.so', which is not a file.\n"


def test_on_a_tpu_no_rank_is_started():
    result = torus("launch", "job.py", before=ONE_HOST_OF_CHIPS, TORUS_PLATFORM=None)
    assert result.returncode == 1 and "pip install libtpu" in notice(result)


def test_on_a_tpu_the_doctor_gets_as_far_as_the_platform():
    result = torus("doctor", before=ONE_HOST_OF_CHIPS, TORUS_PLATFORM=None)
    *healthy, last = result.stdout.splitlines()
    assert result.returncode == 1 and [line.split()[0] for line in healthy] == ["ok"] * 3
    assert last.startswith("FAIL  platform") and MISSING in last


@pytest.mark.parametrize(
    "command",
    [
        ["pytest", "--tpu-compiler", str(ROOT / "tests/test_precision.py")],
        ["conformance", "--tpu-compiler"],
        ["benchmarks", "--tpu-compiler"],
        ["benchmarks", "--rows", "mlp", "resnet50-v6e"],
    ],
    ids=["tests", "conformance", "benchmarks", "one row"],
)
def test_a_check_that_needs_it_fails_before_any_work(command):
    result = run_module(*command)
    assert result.returncode != 0 and result.stdout == "" and MISSING in result.stderr
    assert "Traceback" not in result.stderr and not Path("build").exists()


def test_make_fails_before_it_installs_or_builds(tmp_path):
    command = ["make", "--directory", ROOT, "test-tpu-compiler", f"VENV={tmp_path}/venv"]
    environ = {"PATH": os.environ["PATH"]}  # Without the flags of the make that runs this test.
    result = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    assert result.returncode != 0 and result.stderr.startswith("Nothing was checked: libtpu")
    assert not (tmp_path / "venv").exists()
