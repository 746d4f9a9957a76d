"""`torus install-vllm`."""

import argparse
import os
import subprocess
import sys
from importlib import metadata
from typing import Any

from torch_torus.vllm import VERSION

_BUILD_TOOLS = ["setuptools>=77.0.3,<81", "setuptools-scm>=8", "setuptools-rust>=1.9", "wheel"]
_SETTINGS = {
    "VLLM_TARGET_DEVICE": "empty",
    "VLLM_VERSION_OVERRIDE": VERSION,
    # Its front end in Rust is optional, and takes long to build.
    "CARGO": "false",
    "RUSTUP_AUTO_INSTALL": "0",
}


def _install(_: argparse.Namespace) -> int:
    """vLLM's wheels need CUDA and another torch. From source it is only Python."""
    pip = [sys.executable, "-m", "pip", "install"]
    vllm = ["--no-build-isolation", "--no-binary", "vllm", f"vllm=={VERSION}"]
    for arguments in _BUILD_TOOLS, [*vllm, f"torch=={metadata.version('torch')}"]:
        if status := subprocess.run([*pip, *arguments], env=os.environ | _SETTINGS).returncode:
            raise RuntimeError(f"vLLM was not installed: pip ended with {status}.")
    return 0


def add_to(commands: Any) -> None:
    parser = commands.add_parser("install-vllm", help=f"install vLLM {VERSION} for this torch")
    parser.set_defaults(run=_install)
