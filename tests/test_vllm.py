"""vLLM has an environment of its own. `make test-vllm` has the rest of its tests."""

import os
import subprocess
import sys

from support import TESTS, WITH_TESTS, run_python


def test_a_server_from_end_to_end():
    command = [sys.executable, "-m", "serving", "tests/serving/check_http.py"]
    environ = os.environ | {"PYTHONPATH": WITH_TESTS}
    result = subprocess.run(command, cwd=TESTS.parent, env=environ, capture_output=True, text=True)
    assert "1 passed" in result.stdout and result.returncode == 0, result.stdout + result.stderr


def test_the_platform_is_offered_only_where_torus_is_on():
    code = """
        import sys, _torus_startup
        print(_torus_startup.vllm_platform(), any("vllm" in name for name in sys.modules))
    """
    assert run_python(code).stdout == "torch_torus.vllm.platform.TorusPlatform False\n"
    assert run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout == "None False\n"
