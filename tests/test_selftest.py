"""`torus selftest` and `torus run --check`, also on a device that is made to go wrong."""

import json
import os
import socket
import textwrap

import pytest
from support import torus

from torch_torus._selftest import privacy

JOB = """
import torch
x = torch.randn(64, 64).to("tpu")
y = (x @ x).relu() + 1
z = y.cos() * 2
print((z.sum(1) + y[0]).shape, (z - z.mean()).sum().isfinite().item(), (z + y).cpu().shape)
"""


def selftest(folder, *names, timeout=100, **environ):
    file = folder / "report.json"
    result = torus(
        "selftest", "--output", file, f"--timeout={timeout}", "--only", *names, **environ
    )
    report = json.loads(file.read_text())
    return result, report, {check["name"]: check for check in report["checks"]}


def test_a_healthy_device_passes_a_check_of_each_kind(tmp_path):
    names = ["ops/topk", "training/eager", "kernels/pallas", "timings/one-item", "collectives"]
    result, report, checks = selftest(tmp_path, *names)
    assert result.returncode == 0 and "6 passed, 0 failed" in result.stdout
    assert list(checks) == ["start", *names] and "times the CPU's" in checks[names[3]]["detail"]
    assert (report["format"], report["version"]) == ("torus-selftest", 1)
    assert {"torch", "torch-torus"} <= report["versions"].keys()


def test_it_goes_on_past_a_wrong_number_and_a_crash_and_keeps_no_secret(stand_in, tmp_path):
    faults = {"STAND_IN_CALLS_TO_MISCOMPILE": 1, "STAND_IN_ABORTS_ON": "stablehlo.fft"}
    secrets = {"HF_TOKEN": "hf_abcdefghij", "XLA_FLAGS": "", "LIBTPU_INIT_ARGS": "--api_key=xyzzy"}
    names = ["ops/functions", "ops/fft", "ops/ties"]
    result, report, checks = selftest(tmp_path, *names, **stand_in, **faults, **secrets)
    assert result.returncode == 1 and report["chips"] == ["v5p"] * 4
    assert [checks[name]["state"] for name in names] == ["failed", "failed", "passed"]
    assert "not close" in checks[names[0]]["detail"] and "SIGABRT" in checks[names[1]]["detail"]
    for secret in "hf_abcdefghij", "xyzzy", str(tmp_path), stand_in["STAND_IN_ROOT"]:
        assert secret not in json.dumps(report)


def test_a_device_that_hangs_or_does_not_start_still_gives_a_file(tmp_path):
    result, _, checks = selftest(tmp_path, "ops/ties", "collectives", timeout=0.05)
    assert result.returncode == 1 and "over 0.05 s" in checks["start"]["detail"]
    assert [check["state"] for check in checks.values()] == ["failed", "not run", "not run"]


def test_a_bad_request_is_refused_before_any_check(tmp_path):
    unknown = torus("selftest", "--output", tmp_path / "file", "--only", "opps")
    assert unknown.stdout == "" and "No check begins with 'opps'" in unknown.stderr
    nowhere = torus("selftest", "--output", tmp_path / "no/folder")
    assert nowhere.stdout == "" and "No such file or directory" in nowhere.stderr


def test_names_addresses_and_values_of_variables_are_scrubbed(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "t1v-n-worker")
    monkeypatch.setattr(os, "environ", {"DB_PASS": "hunter2", "OTHER": "a long value", "N": "12"})
    text = "hunter2, a long value, 12, t1v-n-worker, 10.0.0.8, gs://our-bucket/x /home/someone/a.py"
    assert privacy.scrub(text) == "$DB_PASS, $OTHER, 12, <host>, <address>, <url> ~/a.py"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path / "job.py"


def test_a_check_passes_a_training_job_and_changes_none_of_its_numbers(stand_in, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
            import torch
            torch.manual_seed(0)
            layer = torch.nn.TransformerEncoderLayer(32, 2, 64)
            model = torch.nn.Sequential(torch.nn.Embedding(9, 32), layer).to("tpu")
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(3):
                with torch.autocast("tpu"):
                    loss = model(torch.randint(9, (5, 4)).to("tpu")).square().mean()
                loss.backward()
                optimizer.step()
                print(loss.item())
        """)
    )
    checked, plain = (
        torus("run", *how, tmp_path / "train.py", **stand_in) for how in (["--check"], [])
    )
    assert checked.returncode == 0 and checked.stdout == plain.stdout
    assert "agree, 0 differ, and 0 could not be checked" in checked.stderr
    assert "Checked op by op" not in plain.stderr and ": 0 programs agree" not in checked.stderr


def test_a_check_names_the_line_of_an_op_that_is_wrong(stand_in, job, tmp_path):
    faulty = {"STAND_IN_CALLS_TO_MISCOMPILE": 1, "TORUS_CACHE_DIR": tmp_path / "cache"}
    result = torus("run", "--check", job, **stand_in, **faulty)
    assert result.returncode == 1 and f"Differs at {job}:5: aten::cos is off by" in result.stderr


def test_a_check_tells_when_only_the_fused_program_is_wrong(stand_in, job, tmp_path):
    faulty = {"STAND_IN_CALLS_TO_MISCOMPILE": 2, "TORUS_CACHE_DIR": tmp_path / "cache"}
    result = torus("run", "--check", job, **stand_in, **faulty)
    assert result.returncode == 1
    assert f"Differs at {job}:5: fused with the ops around it, aten::mul is" in result.stderr
