"""Whole models match the CPU in every mode, and the TPU compiler accepts all their programs."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import python

from torch_torus import _tpu_compiler

MODES = ["debug", "strict", "fused"]


@pytest.fixture(scope="module", params=["gpt2", "llama", "resnet"])
def model(request, tmp_path_factory):
    """The folder of its programs, and a function from a mode (or "cpu") to its results."""
    folder = tmp_path_factory.mktemp(request.param)
    size = "full" if request.config.getoption("--full-size") else "small"

    @functools.cache
    def results(mode):
        if mode == "cpu":
            environ = {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}
        else:
            environ = {
                "TORUS_EAGER_MODE": mode,
                "TORUS_FALLBACK": "error",
                "TORUS_DUMP_DIR": folder,
            }
        file = folder / "results.pt"
        script = Path(__file__).with_name("models.py")
        arguments = [
            sys.executable,
            script,
            request.param,
            size,
            "cpu" if mode == "cpu" else "tpu",
            file,
        ]
        finished = subprocess.run(**python("", **environ) | {"args": arguments}, check=False)
        assert finished.returncode == 0, finished.stderr
        record = torch.load(file)
        file.unlink()
        return record

    return folder, results


def assert_near(actual, expected, tolerance, what):
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert actual.shape == expected.shape and error <= tolerance, f"{what} is off by {error:.1e}"


@pytest.mark.parametrize("eager_mode", MODES)
def test_it_matches_the_cpu(model, eager_mode):
    _, results = model
    actual, expected = results(eager_mode), results("cpu")
    assert actual.get("tokens") == expected.get("tokens")
    assert_near(actual["outputs"], expected["outputs"], 1e-4, "the output")
    for name, gradient in expected["gradients"].items():
        assert_near(actual["gradients"][name], gradient, 1e-3, f"the gradient of {name}")
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-3)
    assert expected["losses"][-1] < expected["losses"][0]
    for name, buffer in expected["buffers"].items():
        assert_near(actual["buffers"][name], buffer, 1e-3, name)


def test_the_tpu_compiler_accepts_its_programs(model):
    folder, results = model
    for eager_mode in MODES:
        results(eager_mode)
    programs = sorted(folder.glob("*.mlir"))
    assert len(programs) > 50
    assert _tpu_compiler.refusals(programs, ["v5e", "v6e"]) == []


def test_the_tpu_compiler_does_refuse_what_a_tpu_lacks(tmp_path):
    program = tmp_path / "dot.mlir"
    program.write_text("""
        func.func @main(%a: tensor<8x8xi64>) -> tensor<8x8xi64> {
          %0 = stablehlo.dot %a, %a : (tensor<8x8xi64>, tensor<8x8xi64>) -> tensor<8x8xi64>
          return %0 : tensor<8x8xi64>
        }
    """)
    (refusal,) = _tpu_compiler.refusals([program], ["v6e"])
    assert "X64" in refusal
