"""Runs programs that were written for CUDA or for PyTorch/XLA."""

import importlib
import os
import sys
from pathlib import Path

__all__ = ["enable_cuda", "enable_xla"]


def enable_cuda() -> None:
    """Makes "cuda" a name for the device, in this process and in those that it starts.

    Call it before importing the libraries that look for a GPU.
    """
    from torch_torus import _activation

    if _activation.problem is not None:
        raise RuntimeError(f"Torus is off: {_activation.problem}")
    importlib.import_module("torch_torus.compat._cuda").install()
    os.environ["TORUS_CUDA"] = "1"


def enable_xla() -> None:
    """Makes `import torch_xla` give Torus, in this process and in those that it spawns.

    It also turns on lazy mode, and makes "xla" a name for the device.
    """
    folder = str(Path(__file__).with_name("_modules"))
    loaded = getattr(sys.modules.get("torch_xla"), "__file__", None) or folder
    if not loaded.startswith(folder):
        raise RuntimeError("The real torch_xla has been imported. Call enable_xla() before that.")
    if folder not in sys.path:
        sys.path.insert(0, folder)  # multiprocessing hands this to its children.
    importlib.import_module("torch_xla")
