"""Scripts for CUDA, under the switch. It cannot be undone, so each has a process."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import sweep
import torch
from support import python, torus

SCRIPTS = Path(__file__).with_name("cuda_scripts")
MODEL, CLASSIFIER = SCRIPTS / "language_model.py", SCRIPTS / "classifier.py"
SETTINGS = {"TORUS_FALLBACK": "error", "XLA_FLAGS": sweep.QUICK_COMPILES}


def printed(finished):
    assert finished.returncode == 0, finished.stderr
    assert "keeps compiling" not in finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def on_the_cpu(script):
    settings = python("", TORCH_DEVICE_BACKEND_AUTOLOAD=0, CUDA_VISIBLE_DEVICES="")
    command = settings | {"args": [sys.executable, script]}
    return printed(subprocess.run(**command, timeout=300, check=False))["losses"]


@pytest.fixture(scope="module")
def expected():
    return on_the_cpu(MODEL)


def test_each_name_reaches_the_device():
    checks = "-m", "pytest", "-q", "-p", "no:cacheprovider", SCRIPTS / "check_names.py"
    finished = torus("run", "--cuda", *checks, CUDA_VISIBLE_DEVICES=None, **SETTINGS)
    assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-2000:]


def test_a_script_trains_in_bfloat16_and_hears_once_what_did_nothing(expected):
    finished = torus("run", "--cuda", MODEL, "--narrow", **SETTINGS)
    result = printed(finished)
    assert (result["dtype"], result["place"]) == ("torch.bfloat16", "device(type='tpu', index=0)")
    assert result["losses"] == pytest.approx(expected, rel=2**-7)
    lines = MODEL.read_text().splitlines()
    for name in "torch.backends.cudnn.benchmark", "torch.cuda.nvtx.mark":
        number = next(i for i, line in enumerate(lines, 1) if name in line)
        assert finished.stderr.count(f"{MODEL}:{number}: {name} did nothing") == 1


def test_a_compiled_script_trains_on_two_ranks(expected):
    finished = torus("launch", "--cuda", "--ranks=2", MODEL, "--compile", **SETTINGS)
    assert printed(finished)["losses"] == pytest.approx(expected, rel=1e-5)
    assert finished.stderr.count("benchmark did nothing") == 1


def test_spawned_workers_each_take_a_chip_and_join(stand_in):
    settings = SETTINGS | stand_in | {"CUDA_VISIBLE_DEVICES": "0,1"}
    result = printed(torus("run", "--cuda", CLASSIFIER, **settings))
    assert result["place"] == "device(type='tpu', index=1)"
    assert result["losses"] == pytest.approx(on_the_cpu(CLASSIFIER), rel=1e-5)


def test_a_worker_that_opened_its_chip_alone_is_told_so(stand_in):
    code = """
        import torch, torch.distributed as dist
        torch.ones(1).cuda()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
        """
    finished = subprocess.run(**python(code, **stand_in, TORUS_CUDA=1), timeout=300, check=False)
    assert "Call init_process_group before anything uses the device" in finished.stderr


def test_a_plan_rehearses_it(tmp_path):
    options = "--target=v6e-8", "--no-compile", "--json", tmp_path / "plan.json"
    finished = torus("plan", "--cuda", *options, MODEL, "--narrow")
    assert finished.returncode == 0, finished.stderr
    assert "language_model.py" in (tmp_path / "plan.json").read_text()


def test_the_switch_goes_with_a_job_to_the_cloud(capsys, monkeypatch):
    from torch_torus import _cli

    monkeypatch.chdir(SCRIPTS)
    monkeypatch.setenv("TORUS_CUDA", "0")  # So that it is put back.
    words = "launch --cuda --on gke --target v6e-8 --image mine --dry-run language_model.py"
    arguments = _cli._parser().parse_args(shlex.split(words))
    assert arguments.run(arguments) == 0
    assert "TORUS_CUDA" in capsys.readouterr().out


def test_it_is_off_until_it_is_called_for_and_may_come_late():
    finished = subprocess.run(
        **python(
            """
            import sys, torch
            def of_cuda():
                modules = [x for name, x in sys.modules.items() if name.startswith("torch.cuda")]
                found = [x for module in modules for x in vars(module).values()]
                return [*found, torch.Tensor.cuda, torch.Tensor.is_cuda, torch.device.type]
            before = of_cuda()
            from torch_torus import compat
            x, early = torch.ones(2, device="tpu"), torch.device("cuda")
            assert all(a is b for a, b in zip(before, of_cuda(), strict=True))
            assert not x.is_cuda and early != torch.device("tpu")

            import triton
            step = lambda x: x.cuda() + (x.is_cuda and torch.cuda.is_available())
            compiled = torch.compile(step, fullgraph=True)
            torch.compile(torch.neg)(x)
            compat.enable_cuda()
            compat.enable_cuda()
            assert compiled(x).tolist() == [2, 2]
            launch = lambda: triton.JITFunction.run(None, grid=(1,), warmup=False)
            for call, cause in (lambda: x.to(early), "after enable_cuda"), (launch, "Triton"):
                try:
                    call()
                except NotImplementedError as error:
                    print(cause in str(error))
            from flash_attn.flash_attn_interface import flash_attn_func
            """,
            TORCH_DEVICE_BACKEND_AUTOLOAD=0,
        ),
        timeout=300,
        check=False,
    )
    assert finished.stdout.split() == ["True", "True"], finished.stderr
    assert finished.stderr.rstrip().endswith("scaled_dot_product_attention.")


def test_torch_tpu_has_the_names_that_code_for_cuda_uses():
    from torch.tpu.amp import GradScaler, autocast

    x = torch.ones(2, 2, device="tpu")
    with autocast():
        assert GradScaler(init_scale=4).scale(x @ x).tolist() == [[8, 8], [8, 8]]
        assert (x @ x).dtype == torch.bfloat16
    assert torch.tpu.OutOfMemoryError is torch.OutOfMemoryError
    assert torch.tpu.max_memory_cached() == torch.tpu.max_memory_reserved()
