import os
import shutil
import tempfile

# Before torch is imported. The tests start from an empty cache and from the default settings.
for name in [name for name in os.environ if name.startswith("TORUS_") and name != "TORUS_PLATFORM"]:
    del os.environ[name]
os.environ.setdefault("TORUS_PLATFORM", "cpu")
CACHE = os.environ["TORUS_CACHE_DIR"] = tempfile.mkdtemp(prefix="torus-tests-")

import pytest  # noqa: E402
import torch  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="use the pretrained models")
    parser.addoption("--samples", type=int, default=2, help="OpInfo samples for each op and dtype")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:.*has no TPU lowering")
    config.add_cleanup(lambda: shutil.rmtree(CACHE, ignore_errors=True))


@pytest.fixture(autouse=True)
def fresh_device():
    torch.manual_seed(0)
    torch.tpu.reset_stats()
    with torch.tpu.precision(torch.tpu.Precision.HIGHEST):
        yield
    torch.tpu.synchronize()  # A late error belongs to the test that caused it.


@pytest.fixture(params=["debug", "strict", "fused"])
def mode(request):
    with torch.tpu.set_eager_mode(request.param):
        yield request.param
