"""Two opinions on our programs that need no accelerator. Neither knows a TPU's own limits."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from torch_torus import _C

CUDA_PLUGIN = Path(__file__).parents[1] / "build/cuda-plugin"


@contextlib.contextmanager
def cuda_plugin():
    """This process and its children find XLA's CUDA plugin."""
    if not (CUDA_PLUGIN / ".installed").exists():
        raise RuntimeError("XLA's CUDA plugin is missing. Run `make build/cuda-plugin/.installed`.")
    folders = filter(None, [str(CUDA_PLUGIN), os.environ.get("PYTHONPATH")])
    with (
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(folders)),
        mock.patch("sys.path", [str(CUDA_PLUGIN), *sys.path]),
    ):
        yield


@functools.cache
def plugin_version():
    torch.tpu.init()
    return ".".join(map(str, _C.plugin_attributes()["stablehlo_current_version"]))


def objection(text):
    """What jaxlib has against a program, as StableHLO of the version that the plugin names."""
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    version = stablehlo.get_smaller_version(plugin_version(), stablehlo.get_current_version())
    with mlir.make_ir_context():
        try:
            # Parsing verifies. CHLO has no versions, and passes as another dialect.
            stablehlo.serialize_portable_artifact(ir.Module.parse(text), version, True)
        except (ir.MLIRError, ValueError) as error:
            return str(error)
    return None
