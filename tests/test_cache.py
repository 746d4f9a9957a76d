"""The compilation cache on disk, between processes."""

import contextlib
import fcntl
import json
import os
import subprocess

import pytest
from support import python, run_python, torus

from torch_torus import _cache, _cache_sharing

TRAINING = """
    import json, torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        loss = model(torch.ones(2, 4, device="tpu")).square().sum()
        loss.backward()
        optimizer.step()
    print(json.dumps({"loss": loss.item(), **torch.tpu.stats()}))
"""


def train(directory, prelude="", **environ):
    return json.loads(
        run_python(f"    {prelude}{TRAINING}", TORUS_CACHE_DIR=directory, **environ).stdout
    )


@pytest.fixture(scope="module")
def cold():
    return train("unused", TORUS_CACHE_SIZE=0)


def test_a_second_process_compiles_nothing_and_gets_the_same_bits(tmp_path, cold):
    assert train(tmp_path)["compiles"] == cold["compiles"] > 0
    warm = train(tmp_path)
    assert (warm["compiles"], warm["disk_cache_hits"]) == (0, cold["compiles"])
    assert warm["loss"] == cold["loss"]


def test_other_compiler_flags_do_not_share_entries(tmp_path, cold):
    train(tmp_path)
    assert train(tmp_path, XLA_FLAGS="--xla_backend_optimization_level=1")["disk_cache_hits"] == 0


def test_of_many_processes_only_one_compiles_each_program(tmp_path, cold):
    processes = [subprocess.Popen(**python(TRAINING, TORUS_CACHE_DIR=tmp_path)) for _ in range(3)]
    results = [json.loads(process.communicate(timeout=300)[0]) for process in processes]
    assert sum(result["compiles"] for result in results) == cold["compiles"]
    assert {result["loss"] for result in results} == {cold["loss"]}
    assert {path.suffix for path in tmp_path.iterdir()} == {".torus"}


def test_damaged_entries_are_compiled_again_and_mended(tmp_path, cold):
    train(tmp_path)
    first, second, *_ = tmp_path.iterdir()
    first.write_bytes(first.read_bytes()[:-100] + bytes(100 * [0xFF]))
    second.write_bytes(b"")
    result = train(tmp_path)
    assert (result["compiles"], result["loss"]) == (2, cold["loss"])
    assert train(tmp_path)["compiles"] == 0


def test_entries_of_the_first_format_are_compiled_again_wherever_they_come_from(tmp_path, cold):
    old, unpacked = tmp_path / "old", tmp_path / "unpacked"
    train(old)
    for entry in old.iterdir():
        content = entry.read_bytes()
        assert content.startswith(b"TORUSX\0\2")
        entry.write_bytes(b"TORUSX\0\1" + content[8:])
    _cache_sharing.pack(old, str(tmp_path / "pack"))
    assert _cache_sharing.unpack(str(tmp_path / "pack"), unpacked) == _cache.usage(old)
    result = train(unpacked)
    assert (result["disk_cache_hits"], result["loss"]) == (0, cold["loss"])
    assert {entry.read_bytes()[7] for entry in unpacked.iterdir()} == {2}


@pytest.fixture
def no_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))}


def test_the_default_folder_is_private_and_a_named_one_is_shared(tmp_path, cold, no_umask):
    home = tmp_path / "home"
    default = {"TORUS_CACHE_DIR": None, "XDG_CACHE_HOME": home}
    train(tmp_path / "named")
    assert modes(tmp_path / "named") == {0o777, 0o666}
    assert torus("cache", "pull", tmp_path / "named", **default).returncode == 0
    assert modes(home) == {0o700, 0o600}

    # As an older version left it, but for one entry.
    (home / "torus").chmod(0o777)
    for entry in list((home / "torus").iterdir())[1:]:
        entry.chmod(0o666)
    assert train(home / "torus")["compiles"] == 0
    result = train(None, XDG_CACHE_HOME=home)
    assert (result["disk_cache_hits"], result["loss"]) == (1, cold["loss"])
    assert modes(home) == {0o700, 0o600}

    entry.chmod(0o666)
    assert torus("cache", "push", tmp_path / "pushed", **default).returncode == 0
    assert _cache.usage(tmp_path / "pushed").programs == cold["compiles"] - 1


def test_a_default_folder_of_another_user_is_left_alone(tmp_path):
    (tmp_path / "torus").mkdir()
    code = "    import os; owner = os.geteuid(); os.geteuid = lambda: owner + 1" + TRAINING
    warned = run_python(code, TORUS_CACHE_DIR=None, XDG_CACHE_HOME=tmp_path).stderr
    assert "belongs to another user" in warned and not list((tmp_path / "torus").iterdir())


def test_a_full_disk_costs_only_the_compiles(tmp_path, cold):
    # Each write past the limit fails, as on a full disk.
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (200, 200))"
    result = train(tmp_path, limit)
    assert (result["compiles"], result["loss"]) == (cold["compiles"], cold["loss"])
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_costs_only_the_compiles(cold):
    result = train("/proc/no-cache-here")
    assert (result["compiles"], result["loss"]) == (cold["compiles"], cold["loss"])


def test_the_command_shows_and_clears_only_our_entries(tmp_path, cold):
    train(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    shown = torus("cache", TORUS_CACHE_DIR=tmp_path, TORUS_CACHE_SIZE="1.5 GB").stdout
    assert f"{tmp_path}: {cold['compiles']} programs" in shown and "of 1.5 GiB" in shown
    assert torus("cache", "clear", TORUS_CACHE_DIR=tmp_path).returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_command_refuses_a_size_that_is_no_size():
    result = torus("cache", TORUS_CACHE_SIZE="lots")
    assert result.returncode == 1 and result.stderr.startswith("torus: TORUS_CACHE_SIZE must be")


def test_no_op_waits_for_a_compile(tmp_path):
    code = """
        import signal, torch
        signal.alarm(60)
        x = torch.zeros(2, device="tpu")
        for i in range(500):
            x = x + torch.ones(2).to("tpu") * i
        print("recorded", flush=True)
        print(x.tolist())
    """
    run_python(code, TORUS_CACHE_DIR=tmp_path)
    # Each compile now waits for this process, as it would for another that is making its entry.
    with contextlib.ExitStack() as locks:
        for entry in list(tmp_path.rglob("*.torus")):
            entry.unlink()
            lock = locks.enter_context(entry.with_suffix(".torus-lock").open("w"))
            fcntl.lockf(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(**python(code, TORUS_CACHE_DIR=tmp_path))
        assert process.stdout.readline() == "recorded\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
    assert process.communicate() == ("[124750.0, 124750.0]\n", "")
