"""`torus launch`, with no cloud: dry runs, and a stand-in for gcloud that starts real workers."""

import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil
import pytest
import sweep
from cloud.launching import AWKWARD, PLACES, dry_run, launch
from support import TESTS, WITH_TESTS
from training import tiny

from torch_torus._launch import packing, tpu_vm

VM = [*PLACES["tpu-vm"], "--target", "v5p-16", "--install", "true", "--name", f"t{os.getpid()}"]
SECRET = "hf_it's $ecret"
ECHO = """
import json, os, sys
seen = {name: os.environ.get(name) for name in ["WORLD_SIZE", "NOTE", "HF_TOKEN"]}
with open(f"{os.environ['SEEN']}/{os.environ['RANK']}.json", "w") as file:
    json.dump([sys.argv[1:], seen], file)
print("Rank", os.environ["RANK"], "is done")
"""
LINGER = """
import os, signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("Saved")))
with open(f"{os.environ['SEEN']}/{os.environ['RANK']}.pids", "w") as file:
    print(os.getpid(), os.getppid(), child.pid, file=file)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    """The only gcloud on the path is the stand-in, and kubectl fails."""
    for name in "code", "bin":
        (tmp_path / name).mkdir()
    stand_in = (TESTS / "cloud/gcloud.py").read_text()
    for name, text in {"gcloud": stand_in, "kubectl": "raise SystemExit(9)"}.items():
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\n{text}")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{Path(sys.executable).parent}:/usr/bin:/bin")
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("SEEN", str(tmp_path))
    monkeypatch.chdir(tmp_path / "code")
    Path("echo.py").write_text(ECHO)
    Path("config.yaml").write_text(tiny.CONFIG)
    return tmp_path / "code"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    worker = {
        "MASTER_PORT": port,
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1",
        "TPU_HOST_BOUNDS": "1,1,2",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
        "PYTHONPATH": WITH_TESTS,
        "XLA_FLAGS": sweep.QUICK_COMPILES,
    }
    (tmp_path / "environ.json").write_text(json.dumps(os.environ | worker))
    monkeypatch.setattr(tpu_vm, "_POLL_SECONDS", 0.01)
    return tmp_path


def verbs(cloud):
    calls = (cloud / "calls").read_text().splitlines() if (cloud / "calls").exists() else []
    return [call[call.index("tpus") + 2] for call in map(json.loads, calls)]


def seen(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def expanded(word):
    """As Kubernetes would."""
    return re.sub(r"\$\$|\$\(HOME\)", lambda match: "$" if match[0] == "$$" else "/root", word)


def pod_of(job_set):
    return job_set["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


def test_a_job_on_tpu_vms_from_renting_to_deleting(cloud, monkeypatch, capfd):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    (cloud / "hang up").touch()
    options = ["--env", "NOTE=$a 'b'", "--secret", "HF_TOKEN"]
    assert launch(*VM, *options, "echo.py", *AWKWARD, answer="y\n") == 0
    variables = {"WORLD_SIZE": "2", "NOTE": "$a 'b'", "HF_TOKEN": SECRET}
    assert seen(cloud) == [[AWKWARD, variables]] * 2
    assert launch(*VM, "--logs") == launch(*VM, "--status") == 0
    printed = "".join(capfd.readouterr())
    assert all(each in printed for each in ["WAITING_FOR", "Rank 0 is done", "ended with 0"])
    assert "hf_it" not in printed + (cloud / "calls").read_text()
    assert launch(*VM, "--delete", answer="\n") == 1 and "delete" not in verbs(cloud)
    assert launch(*VM, "--delete", "--yes") == 0 and not (cloud / "0").exists()


def test_a_worker_that_fails_after_the_first_has_ended_fails_the_job(cloud, capfd):
    subprocess.run(["gcloud", "compute", "tpus", "queued-resources", "create", "it"], check=True)
    for home, job in ("0", "true"), ("1", "sleep 3; echo The disk is full; (exit 7)"):
        (folder := cloud / home / "torus" / VM[-1]).mkdir(parents=True)
        script = f": > log; {{ {job}; echo $? > status; }} > log 2>&1 & echo $! > pid"
        subprocess.run(["sh", "-c", script], cwd=folder, check=True)
    assert launch(*VM, "--logs") == 7
    assert capfd.readouterr().out.count("The disk is full") == 1


def test_stopping_gives_time_to_save_and_leaves_no_process(cloud, code):
    (code / "linger.py").write_text(LINGER)
    subprocess.run(["gcloud", "compute", "tpus", "queued-resources", "create", "it"], check=True)
    follower = tiny.start(code, "launch", *VM, "--yes", "linger.py")
    while len(pids := "".join(x.read_text() for x in cloud.glob("*.pids")).split()) < 6:
        assert follower.poll() is None, (code / "log").read_text()
        time.sleep(0.1)
    processes = [psutil.Process(int(pid)) for pid in pids]
    assert launch(*VM, "--stop") == 0
    assert not [x for x in processes if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]
    assert follower.wait(60) != 0 and "Saved" in (code / "log").read_text()


def test_stopping_waits_for_a_process_that_is_slow_to_end(cloud):
    """One that is ending shows no environment, as this one does, but still holds its chips."""
    subprocess.run(["gcloud", "compute", "tpus", "queued-resources", "create", "it"], check=True)
    script = """trap 'trap "" TERM; exec env -i sleep 3' TERM; sleep 600 & echo; wait"""
    marked = os.environ | {"TORUS_JOB": VM[-1]}
    with subprocess.Popen(["sh", "-c", script], env=marked, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert launch(*VM, "--stop") == 0
        assert process.poll() == 0


@pytest.mark.full_size
def test_training_goes_on_after_a_preemption(cloud, code):
    tiny.write(code)
    (cloud / "preempt").touch()
    overrides = ["data.batch_size=8", "parts.step=training.own_parts.Preempted"]
    spot = [*VM, "--capacity", "spot", "--yes", "config.yaml", *overrides]
    assert launch(*spot, f"output={cloud}/bucket") == 0
    renting = [verb for verb in verbs(cloud) if verb in ("create", "delete")]
    assert renting == ["create", "delete", "create"]
    assert tiny.saved_steps(cloud / "bucket") == ["step-3", "step-4", "step-6"]
    assert list(tiny.logged(cloud / "bucket")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("place", ["gke", "vertex"])
def test_a_container_gets_its_arguments_as_typed(cloud, place):
    _, manifest = dry_run(place, "v6e-16", "echo.py", *AWKWARD)
    if place == "gke":
        command = list(map(expanded, pod_of(manifest["items"][0])["containers"][0]["command"]))
    else:
        command = manifest["workerPoolSpecs"][0]["containerSpec"]["command"]
        assert "$" not in "".join(command)
    alone = {"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    subprocess.run(
        command, env=json.loads((cloud / "environ.json").read_text()) | alone, check=True
    )
    assert [arguments for arguments, _ in seen(cloud)] == [AWKWARD] * 2


@pytest.mark.parametrize(
    ("target", "accelerator", "hosts", "chips", "topology"),
    [
        ("v6e-64", "v6e-64", 16, "4", "8x8"),
        ("v6e-8", "v6e-8", 1, "8", "2x4"),
        ("v5e-16", "v5litepod-16", 4, "4", "4x4"),
        ("v5p-128", "v5p-128", 16, "4", "4x4x4"),
        ("v4-8", "v4-8", 1, "4", "2x2x1"),
    ],
)
def test_hosts_and_topology_follow_from_the_name(
    cloud, target, accelerator, hosts, chips, topology
):
    assert f"--accelerator-type={accelerator}" in dry_run("tpu-vm", target, "echo.py")[0][1]
    (job_set,) = dry_run("gke", target, "echo.py")[1]["items"]
    assert job_set["spec"]["replicatedJobs"][0]["template"]["spec"]["parallelism"] == hosts
    assert pod_of(job_set)["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == topology
    assert pod_of(job_set)["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
    assert not verbs(cloud)


def test_a_7x_of_several_hosts_gets_a_placement_policy_once(cloud):
    (cloud / "bin/kubectl").write_text('#!/bin/sh\ncat > "$CLOUD/applied"')

    def policy_of(*arguments):
        assert launch(*PLACES["gke"], "--yes", *arguments, "echo.py") == 0
        (job_set,) = json.loads((cloud / "applied").read_text())["items"]
        return pod_of(job_set)["nodeSelector"].get("cloud.google.com/placement-policy-name")

    assert policy_of("--target", "7x-8") is policy_of("--target", "v5p-16") is None
    assert policy_of("--target", "7x-16", "--placement-policy", "mine") == "mine"
    name = "tpu7x-16-2x2x2-placement-policy"
    for place in ["--zone", "us-central1-c"], ["--region", "us-central1"]:
        assert policy_of("--target", "7x-16", *place) == name
    calls = [" ".join(json.loads(x)[2:]) for x in (cloud / "calls").read_text().splitlines()]
    assert calls == [
        f"describe {name} --region=us-central1",
        f"create workload-policy {name} --type=HIGH_THROUGHPUT --accelerator-topology=2x2x2 "
        "--region=us-central1",
        f"describe {name} --region=us-central1",
    ]


def test_a_server_is_vllm_on_every_chip_of_its_host():
    given = "--serve", "org/model", "--max-model-len", "4096"
    deployment, _ = dry_run("gke", "v6e-4", *given)[1]["items"]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert " ".join(container["command"]) == (
        "vllm serve org/model --host 0.0.0.0 --port 8000 --tensor-parallel-size 4 "
        "--max-model-len 4096"
    )
    assert container["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]


@pytest.mark.parametrize("place", ["tpu-vm", "gke"])
def test_a_dry_run_shows_no_secret(monkeypatch, place):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    assert "hf_it" not in str(dry_run(place, "v6e-8", "--secret", "HF_TOKEN", "echo.py"))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("what", ["echo.py", "--delete"])
def test_nothing_is_rented_or_deleted_unasked(cloud, capsys, place, what):
    assert launch(*PLACES[place], "--target", "v6e-8", what) == 1
    assert "Nothing was done" in capsys.readouterr().err and not verbs(cloud)


@pytest.mark.parametrize(
    ("place", "arguments", "message"),
    [
        ("gke", "--target v6e-7 echo.py", "no target 'v6e-7'"),
        ("gke", "--target v6e-8 --name a;b echo.py", "--name takes"),
        ("gke", "--target v6e-8 --env HF_TOKEN=x echo.py", "Use --secret HF_TOKEN"),
        ("gke", "--target v6e-8 missing.py", "no script 'missing.py'"),
        ("gke", "--target v6e-8 ../code/echo.py", "only this folder"),
        ("gke", "--target v6e-8 config.yaml", "data.batch_size is 4"),
        ("gke", "--target v6e-4 config.yaml stepz=1", "no key stepz"),
        ("gke", "--target v6e-4 config.yaml", "checkpoints would be lost"),
        ("gke", "--target v6e-16 --serve model", "A server runs on one host"),
        ("gke", "--target v6e-8 --create-queue echo.py", "needs --queue"),
        ("gke", "--target 7x-16 echo.py", "needs --region, or --placement-policy"),
        ("tpu-vm", "--target v6e-8 --bucket gs://b echo.py", "a bucket's name alone"),
        ("tpu-vm", "--target v6e-8 --secret UNSET echo.py", "UNSET is not set"),
        ("tpu-vm", "--target v6e-8 --queue q echo.py", "--queue needs --on gke"),
        ("tpu-vm", "--target 7x-8 echo.py", "only through GKE"),
        ("vertex", "--target v6e-8 --secret HOME echo.py", "Secret Manager"),
    ],
)
def test_a_bad_launch_is_refused_before_any_call(cloud, capsys, place, arguments, message):
    assert launch(*PLACES[place], "--yes", *arguments.split()) == 1
    assert message in capsys.readouterr().err and not verbs(cloud)


def test_a_job_whose_plan_fails_is_not_launched(cloud, code, capsys):
    (code / "large.py").write_text("import torch; print(torch.randn(1 << 42, device='tpu').sum())")
    assert launch("--plan", "large.py") == 1
    assert "does not fit" in capsys.readouterr().out.lower()


def test_the_workers_get_the_code_and_this_torus_and_nothing_ignored(code, tmp_path):
    subprocess.run(["git", "init", "--quiet"], check=True)
    (code / ".gitignore").write_text("keys\n")
    (code / "keys").touch()
    packing.pack_code(tmp_path / "code.tar.gz")
    with tarfile.open(tmp_path / "code.tar.gz") as archive:
        names = archive.getnames()
    assert {"code/echo.py", "torus/pyproject.toml"} <= set(names) and "code/keys" not in names
