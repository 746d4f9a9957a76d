import contextlib
import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

TESTS = Path(__file__).parent
# For a child that imports from the tests.
WITH_TESTS = f"{TESTS / 'site'}:{TESTS}"


def python(code, **environ):
    """Arguments for `subprocess` that run `code` in a new interpreter. None unsets a variable."""
    merged = {
        name: str(value) for name, value in (os.environ | environ).items() if value is not None
    }
    return {
        "args": [sys.executable, "-c", textwrap.dedent(code)],
        "env": merged,
        "text": True,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    }


def run_python(code, **environ):
    result = subprocess.run(**python(code, **environ), timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result


def torus(*arguments, **environ):
    command = python("", **environ) | {"args": [sys.executable, "-m", "torch_torus", *arguments]}
    return subprocess.run(**command, timeout=300, check=False)


def count(name):
    """A counter, once everything that was recorded has run."""
    torch.tpu.synchronize()
    return torch.tpu.stats()[name]


@contextlib.contextmanager
def poisoned_padding():
    """Each op finds NaN, or the largest integer, in the padding of its inputs."""
    from torch_torus import _C  # Importing it turns Torus on, which a reference must not.

    _C.set_poison_padding(True)
    try:
        yield
    finally:
        _C.set_poison_padding(False)


@contextlib.contextmanager
def exact_sizes():
    previous, torch.tpu.dynamic_shapes = torch.tpu.dynamic_shapes, False
    try:
        yield
    finally:
        torch.tpu.dynamic_shapes = previous


def programs_loaded():
    """Compiled or not, since another test may have left them in the cache on disk."""
    return count("compiles") + count("disk_cache_hits")


def next_line():
    """`file:line` for the line after the caller's."""
    frame = inspect.currentframe().f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno + 1}"


def assert_matches_cpu(program, **tolerances):
    """`program` takes a device, and returns tensors."""
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    torch.testing.assert_close(
        program("tpu"), expected, check_device=False, equal_nan=True, **tolerances
    )


def relative_errors(actual, expected):
    """For two dicts of tensors, each difference's norm over that of the expected tensor.

    A tensor that is zero but for rounding, such as the gradient of attention's key bias, is
    measured against a thousandth of the largest.
    """
    assert {key: x.shape for key, x in actual.items()} == {k: x.shape for k, x in expected.items()}
    norms = {key: x.double().norm().item() for key, x in expected.items()}
    least = max([1e-30, *norms.values()]) / 1000
    return {
        key: (actual[key].double() - x.double()).norm().item() / max(norms[key], least)
        for key, x in expected.items()
    }
