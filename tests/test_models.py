"""Whole models match the CPU in every mode, and their programs go to other compilers."""

import subprocess
import sys
from pathlib import Path

import judges
import pytest
import torch
from support import python

from torch_torus import _tpu_compiler


class Model:
    def __init__(self, name, size, folder):
        self.name, self.size, self.folder = name, size, folder
        self.modes = ["strict", "fused", *["debug"] * (size == "full")]

    def _run(self, device, *files, **environ):
        script = Path(__file__).with_name("models.py")
        command = {"args": [sys.executable, script, self.name, self.size, device, *files]}
        finished = subprocess.run(**python("", **environ) | command, check=False)
        assert finished.returncode == 0, finished.stderr

    def run_on_device(self, mode):
        """Returns the file of its results, and leaves its programs in the folder."""
        file = self.folder / f"{mode}.pt"
        if not file.exists():
            settings = {"TORUS_FALLBACK": "error", "TORUS_DUMP": self.folder / mode}
            self._run("tpu", file, TORUS_EAGER_MODE=mode, **settings)
        return file

    def programs(self, modes=None):
        modes = modes or self.modes
        for mode in modes:
            self.run_on_device(mode)
        return list({x.name: x for mode in modes for x in (self.folder / mode).iterdir()}.values())

    def run_reference(self, mode):
        # Only ResNet's depends on the run that it checks: see `relu_gates`.
        file = self.folder / f"cpu-{mode if self.name == 'resnet' else 'any'}.pt"
        if not file.exists():
            self._run("cpu", file, self.run_on_device(mode), TORCH_DEVICE_BACKEND_AUTOLOAD=0)
        return file


@pytest.fixture(scope="module", params=["gpt2", "llama", "resnet"])
def model(request, tmp_path_factory):
    size = "full" if request.config.getoption("--full-size") else "small"
    folder = tmp_path_factory.mktemp(request.param)
    yield Model(request.param, size, folder)
    for file in folder.glob("*.pt"):
        file.unlink()


def assert_near(actual, expected, tolerance, what):
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert actual.shape == expected.shape and error <= tolerance, f"{what} is off by {error:.1e}"


@pytest.mark.parametrize(
    "eager_mode", [pytest.param("debug", marks=pytest.mark.full_size), "strict", "fused"]
)
def test_it_matches_the_cpu(model, eager_mode):
    actual = torch.load(model.run_on_device(eager_mode))
    expected = torch.load(model.run_reference(eager_mode))
    assert actual.get("tokens") == expected.get("tokens")
    assert_near(actual["outputs"], expected["outputs"], 1e-4, "the output")
    for name, gradient in expected["gradients"].items():
        assert_near(actual["gradients"][name], gradient, 1e-3, f"the gradient of {name}")
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-3)
    # The steps are small, so a wrong update would hide within that tolerance.
    falls = [record["losses"][0] - record["losses"][-1] for record in (actual, expected)]
    assert falls[1] > 0 and falls[0] == pytest.approx(falls[1], rel=1e-2)
    for name, buffer in expected["buffers"].items():
        assert_near(actual["buffers"][name], buffer, 1e-3, name)


def test_its_programs_are_valid_stablehlo(model):
    programs = model.programs()
    assert len(programs) > 50
    assert [text for path in programs if (text := judges.objection(path.read_text()))] == []


def test_the_cuda_plugin_compiles_its_fused_programs(model):
    programs = model.programs(["fused"])
    with judges.cuda_plugin():
        assert programs and _tpu_compiler.refusals(programs, ["cuda"]) == []


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_accepts_its_programs(model):
    programs = model.programs()
    assert len(programs) > 50
    assert _tpu_compiler.refusals(programs, ["v5e", "v6e"]) == []


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_does_refuse_what_a_tpu_lacks(tmp_path):
    program = tmp_path / "dot.mlir"
    program.write_text("""
        func.func @main(%a: tensor<8x8xi64>) -> tensor<8x8xi64> {
          %0 = stablehlo.dot %a, %a : (tensor<8x8xi64>, tensor<8x8xi64>) -> tensor<8x8xi64>
          return %0 : tensor<8x8xi64>
        }
    """)
    (refusal,) = _tpu_compiler.refusals([program], ["v6e"])
    assert "While rewriting computation" in refusal and "s64[8,8]" in refusal
