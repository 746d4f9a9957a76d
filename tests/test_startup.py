"""Finding the hardware and the plugin, on a made-up machine. libtpu is never loaded here."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
import torch
from stand_in.machine import Machine
from support import python, run_python, torus

import _torus_startup
from _torus_startup import hardware
from torch_torus import _built_for, _installation, _libtpu, _platforms


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(os, "environ", {})
    with contextlib.closing(Machine(tmp_path)) as made_up:
        yield made_up


@pytest.fixture(params=["made-up", pytest.param("installed", marks=pytest.mark.tpu_compiler)])
def libtpu(request, tmp_path, monkeypatch):
    """Choosing a platform only finds the library, so any file of its name will do."""
    if request.param == "installed":
        return _platforms.find_libtpu()
    library = tmp_path / "packages/libtpu/libtpu.so"
    library.parent.mkdir(parents=True)
    library.write_text("no library")
    monkeypatch.syspath_prepend(tmp_path / "packages")
    return library


def start():
    with _libtpu.starting():
        pass


def test_chips_are_told_from_other_pci_devices(machine, libtpu):
    machine.add_pci_device("0x0042")  # Google's network card.
    machine.add_pci_device("0x006f", vendor="0x8086")
    assert hardware.find_chips() == [] and _platforms.choose().name == "cpu"
    node = machine.add_pci_device("0x006f")
    assert hardware.find_chips() == [("v6e", node)]
    assert _platforms.choose().plugin == libtpu


def test_a_gpu_keeps_us_off_unless_we_are_asked_for(machine):
    assert _torus_startup.wanted()
    (machine.root / "dev/nvidiactl").touch()
    assert not _torus_startup.wanted()
    os.environ["TORUS_PLATFORM"] = "cpu"
    assert _torus_startup.wanted()


def test_importing_the_package_turns_us_on():
    code = """
        import torch
        assert not hasattr(torch, "tpu")
        import torch_torus
        print(torch.ones(1, device="tpu").device)
    """
    assert run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout == "tpu:0\n"
    assert run_python("import torch_torus, torch; print(torch.tpu.device_count())").stdout == "1\n"


def test_libtpu_is_refused_where_there_is_no_chip(machine, libtpu):
    for platform in "tpu", str(libtpu):
        os.environ["TORUS_PLATFORM"] = platform
        with pytest.raises(RuntimeError, match="shows no TPU"):
            _platforms.choose()


def test_a_chip_without_libtpu_is_an_error_and_no_move_to_the_cpu(machine, monkeypatch):
    machine.add_pci_device("0x0063")
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(RuntimeError, match="pip install libtpu"):
        _platforms.choose()


@pytest.mark.parametrize(
    ("device_id", "environ", "index", "bounds"),
    [
        ("0x0063", {}, "0", "1,1,1"),
        ("0x0063", {"LOCAL_RANK": "2", "TPU_HOST_BOUNDS": "2,2,1"}, "2", "1,1,1"),
        ("0x006f", {"LOCAL_RANK": "1", "TPU_VISIBLE_DEVICES": "1,3"}, "3", "1,1,1"),
        ("0x006f", {"TPU_VISIBLE_CHIPS": "2", "TPU_VISIBLE_DEVICES": "1"}, "2", "1,1,1"),
        ("0x0076", {"LOCAL_RANK": "3", "TPU_VISIBLE_CHIPS": "1"}, "1", "1,1,1,1"),
    ],
)
def test_a_process_takes_one_device(machine, device_id, environ, index, bounds):
    for _ in range(4):
        machine.add_pci_device(device_id)
    os.environ.update(environ, LIBTPU_INIT_ARGS="--mine")
    before = dict(os.environ)
    with _libtpu.starting():
        assert os.environ["TPU_VISIBLE_CHIPS"] == os.environ["TPU_VISIBLE_DEVICES"] == index
        assert os.environ["TPU_PROCESS_BOUNDS"] == os.environ["TPU_HOST_BOUNDS"] == bounds
        assert os.environ["LIBTPU_INIT_ARGS"].startswith("--mine --")
    assert os.environ == before


def test_a_start_that_fails_leaves_no_variables(machine):
    machine.add_pci_device("0x0063")
    with pytest.raises(RuntimeError, match="could not start the TPU: no"), _libtpu.starting():
        raise RuntimeError("no")
    assert not [name for name in os.environ if "TPU" in name]


def test_a_launchers_layout_is_left_alone(machine):
    machine.add_pci_device("0x0063")
    os.environ["TPU_PROCESS_BOUNDS"] = "2,2,1"
    with _libtpu.starting():
        assert os.environ["TPU_PROCESS_BOUNDS"] == "2,2,1" and "TPU_VISIBLE_CHIPS" not in os.environ


def test_devices_can_be_chosen_by_their_files(machine):
    nodes = [str(machine.add_pci_device("0x0063")) for _ in range(4)]
    os.environ.update(TPU_VISIBLE_DEVICE_PATHS=f"{nodes[1]},{nodes[3]}", LOCAL_RANK="1")
    assert _platforms.devices_on_host() == 2
    with _libtpu.starting():
        assert os.environ["TPU_VISIBLE_DEVICE_PATHS"] == nodes[3]
        assert os.environ["TPU_VISIBLE_CHIPS"] == "3"
    os.environ["TPU_VISIBLE_DEVICE_PATHS"] = "/dev/vfio/9"
    with pytest.raises(ValueError, match="has '/dev/vfio/9', but the TPU's files are"):
        start()


def test_only_a_device_file_is_a_way_to_a_chip(machine):
    machine.add_pci_device("0x0063", node=False).touch()  # As a sandbox does.
    machine.add_pci_device("0x0063", node=False)
    (machine.root / "sys/bus/pci/devices/0000:00:01.0/vfio-dev/vfio5").mkdir(parents=True)
    node = machine.add_device_file("dev/vfio/devices/vfio5")
    assert hardware.find_chips() == [("v5e", None), ("v5e", node)]


def test_a_chip_that_a_container_was_not_given_is_explained(machine):
    machine.add_pci_device("0x0063", node=False)
    with pytest.raises(RuntimeError, match="pass the devices in"):
        start()


def test_a_chip_that_is_too_old_is_refused(machine):
    machine.add_pci_device("0x0027")
    with pytest.raises(RuntimeError, match="v4 or later"):
        start()


def test_the_process_that_holds_the_chip_is_named(machine):
    node = machine.add_pci_device("0x0063")
    held = os.fdopen(os.open(node, os.O_RDONLY | os.O_NOCTTY))
    with held, subprocess.Popen(["sleep", "60"], stdin=held) as holder:
        try:
            with pytest.raises(RuntimeError, match=f"{node} is held by process {holder.pid} "):
                start()
            assert f"process {holder.pid} " in _libtpu.explain(RuntimeError("open failed"))
        finally:
            holder.kill()
    assert "in another container" in _libtpu.explain(RuntimeError("Device or resource busy"))


def test_any_plugin_can_be_given_by_its_path(tmp_path):
    plugin = shutil.copy(_platforms.cpu(1).plugin, tmp_path / "vendor plugin.so")
    code = """
        import torch
        print(torch.tensor([1, float("nan")], device="tpu").max().item())
        assert "vendor plugin.so" in open("/proc/self/maps").read()
    """
    assert run_python(code, TORUS_PLATFORM=plugin).stdout == "nan\n"


def test_the_cpu_plugin_says_once_that_it_is_no_tpu():
    if hardware.find_chips():
        pytest.skip("this machine has a TPU")
    code = "import torch_torus, torch; torch.ones(1, device='tpu'); torch.ones(1, device='tpu')"
    (notice,) = run_python(code, TORUS_PLATFORM=None).stderr.splitlines()
    assert "no TPU was found" in notice


def test_on_one_core_the_cpu_plugin_computes_on_one_thread():
    code = """
        import os, pathlib, torch
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        x = torch.ones(300, 300, device="tpu")
        assert (x @ x).sum().item() == 300**3
        assert "TF_CPP_MIN_LOG_LEVEL" not in os.environ
        print(*(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
    """
    result = run_python(code, TORUS_PLATFORM="cpu", TF_CPP_MIN_LOG_LEVEL=None)
    assert result.stdout.count("XLAEigen") == 1


@pytest.mark.parametrize(
    "variable", ["TORUS_PLATFORM", "TORUS_EAGER_MODE", "TORUS_FALLBACK", "TORUS_CPU_DEVICES"]
)
def test_a_bad_setting_raises_at_first_use_and_not_at_import(variable):
    code = f"""
        import os, pytest, torch
        with pytest.raises(ValueError, match="{variable} must be .* but is 'bogus'"):
            torch.ones(1, device="tpu")
        del os.environ["{variable}"]
        os.environ["TORUS_PLATFORM"] = "cpu"
        assert torch.ones(1, device="tpu").item() == 1
    """
    run_python(code, **{variable: "bogus"})


@pytest.mark.parametrize(
    ("version", "remedy"),
    [("2.16.9", "--force-reinstall"), ("2.15.0", "torch==2.16."), ("2.160.0", "torch==2.16.")],
)
def test_with_another_torch_the_import_works_and_one_message_has_the_remedy(version, remedy):
    code = f"""
        import torch
        torch.__version__ = type(torch.__version__)("{version}")
        import _torus_startup
        _torus_startup.autoload()
        print(torch.ones(1).item(), hasattr(torch, "tpu"))
    """
    result = subprocess.run(**python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0), check=True)
    problem, command = result.stderr.splitlines()
    assert result.stdout == "1.0 False\n"
    assert f"this is torch {version}" in problem and f"-m pip install {remedy}" in command


def test_without_its_source_the_remedy_is_the_torch_that_it_was_built_for(monkeypatch):
    monkeypatch.setattr(_installation, "source", lambda: None)
    assert _installation.remedy().endswith(f"torch=={_built_for.TORCH_VERSION.split('+')[0]}")


def test_doctor_reports_a_healthy_installation():
    result = torus("doctor")
    assert result.returncode == 0
    for fact in torch.__version__, os.environ["TORUS_CACHE_DIR"], "StableHLO", "matches the CPU":
        assert fact in result.stdout


def test_doctor_says_what_is_wrong_and_how_to_mend_it(tmp_path):
    (tmp_path / "broken.so").write_text("no library")
    result = torus("doctor", TORUS_CACHE_DIR="/proc/nowhere", TORUS_PLATFORM=tmp_path / "broken.so")
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAIL")]
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Set TORUS_CACHE_DIR" in failures[0] and "broken.so" in failures[1]
