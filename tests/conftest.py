import gc
import os
import shutil
import tempfile
from pathlib import Path

# Before torch is imported. The tests start from an empty cache and from the default settings.
for name in [name for name in os.environ if name.startswith("TORUS_") and name != "TORUS_PLATFORM"]:
    del os.environ[name]
os.environ.setdefault("TORUS_PLATFORM", "cpu")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PYTHONWARNINGS"] = REFUSALS = "error:A TPU would refuse"  # In child processes too.
SITE = Path(__file__).with_name("site")
os.environ["PYTHONPATH"] = ":".join(filter(None, [os.environ.get("PYTHONPATH"), str(SITE)]))
CACHE = os.environ["TORUS_CACHE_DIR"] = tempfile.mkdtemp(prefix="torus-tests-")

import pytest  # noqa: E402
import torch  # noqa: E402
from stand_in import machine  # noqa: E402
from support import poisoned_padding  # noqa: E402

from torch_torus import _platforms, _tpu_compiler  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="pretrained models, and every job")
    parser.addoption("--tpu-compiler", action="store_true", help="only the tests that need libtpu")
    parser.addoption("--programs", type=int, default=8, help="scales the random programs")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full-size"):
        items[:] = [item for item in items if not item.get_closest_marker("full_size")]
    wanted = config.getoption("--tpu-compiler")
    others = [item for item in items if bool(item.get_closest_marker("tpu_compiler")) != wanted]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


def pytest_collection_finish():
    if _platforms.is_tpu():
        torch.tpu.init()
        os.environ["TPU_VISIBLE_CHIPS"] = "1"  # This process has the first, so its children do not.
    gc.freeze()  # Each full collection would walk PyTorch's databases and every library again.


def pytest_configure(config):
    config.addinivalue_line("markers", "full_size: a job that only --full-size runs")
    config.addinivalue_line("markers", "tpu_compiler: needs libtpu; only --tpu-compiler runs it")
    config.addinivalue_line("filterwarnings", "error:.*has no TPU lowering")
    config.addinivalue_line("filterwarnings", REFUSALS)
    config.add_cleanup(lambda: shutil.rmtree(CACHE, ignore_errors=True))
    if config.getoption("--tpu-compiler") and (obstacle := _tpu_compiler.obstacle()):
        raise pytest.UsageError(f"Nothing was checked. {obstacle}")


@pytest.fixture(autouse=True)
def fresh_device():
    torch.manual_seed(0)
    torch.tpu.reset_stats()
    yield
    torch.tpu.synchronize()  # A late error belongs to the test that caused it.


@pytest.fixture(params=["debug", "strict", "fused"])
def mode(request):
    with torch.tpu.set_eager_mode(request.param):
        yield request.param


@pytest.fixture(params=["estimated", pytest.param("compiled", marks=pytest.mark.tpu_compiler)])
def plan_options(request):
    """For `torus plan`. There are none if it is to compile."""
    return ["--no-compile"] if request.param == "estimated" else []


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The variables that put a child process on the stand-in."""
    with machine.with_stand_in(tmp_path_factory.mktemp("machine")) as variables:
        yield variables


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def poison():
    with poisoned_padding():
        yield
