"""A program that does not name Torus gives the same bits with it loaded, and never opens it."""

import subprocess
import sys

import cpu_programs
import pytest
import torch
from support import python

SLOW = ["diffusion", "lightning", "pipeline", "sentences"]


def chosen(config):
    everything = config.getoption("--full-size")
    return [name for name in cpu_programs.PROGRAMS if everything or name not in SLOW]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", chosen(metafunc.config))


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    def run(autoload):
        folder = tmp_path_factory.mktemp("programs")
        command = python("", TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
        command["args"] = [sys.executable, cpu_programs.__file__, folder, *chosen(request.config)]
        ended = subprocess.run(**command, timeout=900, check=False)
        assert ended.returncode == 0, ended.stderr[-5000:]
        return folder

    return run(0), run(1)


def plain(result):
    if isinstance(result, torch.Tensor):
        return result.device, result.dtype, result.tolist()
    if isinstance(result, dict):
        return {key: plain(value) for key, value in result.items()}
    return list(map(plain, result)) if isinstance(result, list | tuple) else result


def test_a_program_does_not_notice_torus(folders, name):
    without, loaded = (torch.load(folder / name / "outcome.pt") for folder in folders)
    assert "error" not in without, without["error"]
    assert "error" not in loaded, loaded["error"]
    assert not loaded["opened"]
    assert plain(loaded["result"]) == plain(without["result"])
