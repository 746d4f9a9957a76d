"""Registers the device with PyTorch. This runs inside `import torch`, so it must never raise."""

import logging
import sys
from pathlib import Path

import torch

problem: str | None = None
"""Why Torus is off, with the remedy."""


def activate() -> None:
    global problem
    try:
        problem = _find_problem()
        if problem is None:
            _register()
    except Exception as error:
        from torch_torus import _installation

        problem = f"it failed to load ({error}). To mend that, run:\n  {_installation.remedy()}"
    if problem is not None:
        # Not a warning, which a filter could turn into an error that breaks `import torch`.
        logging.getLogger("torch_torus").warning('Torus and its "tpu" device are off: %s', problem)


def _find_problem() -> str | None:
    from torch_torus import _installation

    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        return (
            f"another package has registered the device {owner!r}, and PyTorch allows only one. "
            "Uninstall one of the two."
        )
    return _installation.mismatch()


def _register() -> None:
    from torch_torus import _C, _settings, tpu

    folders = [Path(torch.__file__).parent, Path(__file__).parent]
    _C.set_library_folders([f"{folder}/" for folder in folders])
    _C.set_device_count(_settings.device_count_or_default())

    torch.utils.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", tpu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.set_autocast_dtype("tpu", torch.bfloat16)
    sys.modules["torch.tpu.memory"] = tpu.memory
    sys.modules["torch.tpu.random"] = tpu.random
