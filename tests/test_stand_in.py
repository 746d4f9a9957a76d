"""Torus on a runtime that behaves as a TPU's is documented to, through a TPU's start-up code."""

import json
import subprocess
import textwrap

import jobs
import pytest
from ranks import collectives
from ranks import model as models
from support import TESTS, python, run_python, torus

PRELUDE = """
import os, subprocess, sys, warnings
import pytest, torch
from torch_torus import _C

def counted(name):
    return _C.device_attributes(0)[name]
"""


@pytest.fixture
def run(stand_in):
    return lambda code, **more: run_python(PRELUDE + textwrap.dedent(code), **stand_in | more)


def test_a_chip_has_one_owner_and_a_child_gets_the_chip_of_its_own_rank(run):
    run("""
        before = dict(os.environ)
        assert torch.ones(2, device="tpu").sum().item() == 2
        assert (torch.tpu.get_device_name(), counted("chip")) == ("TPU v5p", 0)
        assert not [name for name in os.environ.keys() - before if "TPU" in name]

        code = "import torch, torch_torus; print(torch_torus._C.device_attributes(0)['chip'])"
        def child(**environ):
            command = [sys.executable, "-c", code]
            return subprocess.run(command, env=os.environ | environ, capture_output=True, text=True)
        assert child(LOCAL_RANK="3").stdout == "3\\n"
        refused = child().stderr
        assert f"is held by process {os.getpid()} " in refused and "resource busy" in refused
    """)


def test_memory_counts_tiles_and_a_failure_leaves_the_device_usable(run):
    code = """
        thin = torch.ones(16, 1280, 40, dtype=torch.bfloat16).to("tpu")
        assert torch.tpu.memory_reserved() == counted("bytes_in_use") == 5_242_880
        assert torch.tpu.mem_get_info() == ((64 << 20) - 5_242_880, 64 << 20)

        with pytest.raises(torch.OutOfMemoryError):  # It is 4 MiB, but for its padding.
            torch.ones(1 << 18, 4).to("tpu")
        with pytest.raises(torch.OutOfMemoryError, match="CompileTimeHbmOom"):
            torch.arange(1 << 20, device="tpu").view(-1, 4).float().cpu()

        # Its temporaries do not fit beside the ballast, which only its event tells.
        weights, ballast = torch.ones(8).to("tpu"), torch.ones(10 << 20).to("tpu")
        column = torch.ones(2600, 128).to("tpu")
        with pytest.raises(torch.OutOfMemoryError):
            weights += (column @ column.T).softmax(1).sum()
            torch.tpu.synchronize()
        assert weights.tolist() == [1] * 8
        del ballast
        assert round((column @ column.T).softmax(1).sum().item()) == 2600
    """
    run(code, STAND_IN_MEMORY_BYTES=64 << 20)


def test_a_shortage_on_the_core_is_not_called_out_of_memory(run):
    run("""
        x = torch.ones(1, 40, 40, dtype=torch.long).to("tpu")
        with pytest.raises(RuntimeError, match="Freeing tensors will not help.*vmem") as caught:
            torch.nn.functional.avg_pool2d(x, 20).cpu()
        assert not isinstance(caught.value, torch.OutOfMemoryError)
        assert [each.rule for each in torch.tpu.report().findings] == ["64-bit-window"]
    """)


def test_a_core_that_halts_is_an_error_at_the_next_read_and_no_hang(run):
    code = """
        x = torch.ones(4).to("tpu")
        with pytest.raises(RuntimeError, match="aten::add.*<string>.* The core halted"):
            for _ in range(5):
                x = x + 1
                torch.tpu.synchronize()
        with pytest.raises(RuntimeError, match="The core halted"):
            x.cpu()
    """
    run(code, STAND_IN_HALT_AT_LAUNCH=3)


def test_what_a_tpu_may_refuse_falls_back_openly(run):
    run("""
        warnings.simplefilter("ignore")
        def results(device):
            torch.manual_seed(0)
            z = torch.randn(200, 200, dtype=torch.complex128).to(device)
            x = torch.randn(3, 3, dtype=torch.float64).to(device)
            bits = x.clone()
            bits.view(torch.int32)[0] += 1
            z[:2] *= z[2:4].conj()
            return z.t()[1], x.view(torch.int64) >> 1, bits, x.frexp(), torch.linalg.qr(x).R
        torch.testing.assert_close(results("tpu"), results("cpu"), check_device=False)
        ops = {"aten::mul_", "aten::view.dtype", "aten::frexp", "aten::linalg_qr"}
        assert torch.tpu.stats()["fallbacks"].keys() == ops, torch.tpu.stats()
    """)


def test_a_settled_step_uploads_little_and_a_read_waits_once(run):
    code = """
        from torch import nn
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.GELU()) for _ in range(6)]
        model = nn.Sequential(nn.Embedding(50, 16), *blocks).to("tpu")
        groups = [{"params": block.parameters()} for block in model]
        optimizer = torch.optim.AdamW(groups)
        rates = [0.01 * 0.9**i for i in range(len(groups))]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=50)
        for step in range(6):
            torch.tpu.synchronize()
            before = counted("uploads"), torch.tpu.stats()["uploads"], counted("reads")
            ids = torch.randint(16, (8,)).to("tpu")
            nn.functional.cross_entropy(model(ids), ids).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        torch.tpu.synchronize()
        uploads = counted("uploads") - before[0]
        assert uploads == torch.tpu.stats()["uploads"] - before[1] <= 1 + 4, uploads
        assert counted("reads") == before[2] + 1  # Only the forward pass has a status to wait for.

        # Both the index check's status and the number are asked for before the program ends.
        for _ in range(2):
            before = counted("reads"), counted("late_reads")
            model[0](ids).sum().item()
        assert (counted("reads"), counted("late_reads")) == (before[0] + 2, before[1])
    """
    run(code, STAND_IN_LAUNCH_MICROSECONDS=200_000)


def test_a_cache_that_a_plan_saved_serves_the_real_run(stand_in, tmp_path):
    job = tmp_path / "job.py"
    job.write_text(
        textwrap.dedent("""
            import torch
            model = torch.nn.Linear(16, 2).to("tpu")
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(5):
                model(torch.randn(8, 16).to("tpu")).sum().backward()
                optimizer.step()
            torch.tpu.synchronize()
            print(torch.tpu.stats()["compiles"], torch.tpu.stats()["disk_cache_hits"])
        """)
    )
    cache, report = tmp_path / "cache", tmp_path / "plan.json"
    options = "--target", "v5p", "--save-cache", cache, "--json", report
    planned = torus("plan", *options, job, **stand_in)
    assert planned.returncode == 0, planned.stderr
    programs = json.loads(report.read_text())["programs"]
    real = torus("run", job, **stand_in, TORUS_CACHE_DIR=cache)
    assert real.stdout == f"0 {len(programs)}\n"


ON_TWO_RANKS = ["fsdp", "fsdp+lockstep", "ddp+compiled", "tensor", "ranks_that_differ"]


@pytest.mark.parametrize(
    "kind", ["ddp", *(pytest.param(kind, marks=pytest.mark.full_size) for kind in ON_TWO_RANKS)]
)
def test_two_ranks_run_collectives_on_their_chips_and_train(kind, stand_in, tmp_path):
    programs = [f"collectives.{each.__name__}" for each in collectives.ALL if kind == "ddp"]
    job = jobs.Job(tmp_path, [*programs, f"training.{kind}"], jobs.processes(2), **stand_in)
    for program in programs:
        job.results(program)
    expected = models.on_one_cpu(models.transformer(), models.words)
    for result in job.results(f"training.{kind}"):
        assert result["losses"] == pytest.approx(expected, rel=1e-5)
    job.assert_ended_well()
    assert any("replica_groups" in x.read_text() for x in tmp_path.glob("programs/*"))


def test_errors_and_modes_hold(stand_in):
    """`make test-stand-in` runs all of the engine's tests there."""
    files = [TESTS / "test_modes.py", TESTS / "test_threads.py"]
    command = python("import pytest, sys; sys.exit(pytest.main())", **stand_in)
    command["args"] += ["-q", "-p", "no:cacheprovider", *files]
    result = subprocess.run(**command, check=False)
    assert result.returncode == 0, result.stdout[-4000:]
