import inspect
import os
import subprocess
import sys
import textwrap

import torch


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
