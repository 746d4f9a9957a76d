"""What `import torch` runs of Torus.

It stands apart from `torch_torus`, since importing that is how a user turns Torus on.
"""

import importlib
import os
import sys

from _torus_startup import hardware


def wanted() -> bool:
    """A process has one accelerator, and we would displace a GPU that the user meant to use."""
    is_asked_for = os.environ.get("TORUS_PLATFORM") or os.environ.get("TORUS_CUDA") == "1"
    return bool(is_asked_for or not hardware.has_gpu() or hardware.find_chips())


def autoload() -> None:
    if wanted():
        importlib.import_module("torch_torus")


def vllm_platform() -> str | None:
    """vLLM takes Torus wherever PyTorch has."""
    is_on = hasattr(importlib.import_module("torch"), "tpu") and "torch_torus.tpu" in sys.modules
    return "torch_torus.vllm.platform.TorusPlatform" if is_on else None
