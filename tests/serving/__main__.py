"""Runs pytest in vLLM's environment and with no network, once the model has been fetched."""

import os
import sys

from benchmarks import servers, serving

serving.model_folder()
command = servers.isolated([servers.VLLM / "python", "-m", "pytest", "-q", *sys.argv[1:]])
os.execvpe(command[0], command, os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
