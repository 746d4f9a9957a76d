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
    from _torus_startup import hardware
    from torch_torus import _google_name, _installation, _settings

    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        return (
            f"another package has registered the device {owner!r}, and PyTorch allows only one. "
            f"Uninstall {'torch_tpu or Torus' if owner == 'tpu' else 'one of the two'}."
        )
    if _google_name.is_taken():
        both = "Google's torch_tpu is installed too, and PyTorch allows only one. Uninstall one"
        if hardware.find_chips() and not _settings.platform():
            return f"{both}, or choose Torus with TORUS_PLATFORM=tpu."
        logging.getLogger("torch_torus").warning('Torus is the device "tpu". %s of the two.', both)
    return _installation.mismatch()


def library_folders() -> tuple[str, ...]:
    """A line under one of these is not the user's."""
    ours = (f"{Path(__file__).parent}/{start}" for start in ("_", "tpu/", "compat/", "lightning"))
    return f"{Path(torch.__file__).parent}/", *ours  # Not `train`, which is a user of ours.


def _register() -> None:
    from torch_torus import (
        _C,
        _default_compiler,
        _google_name,
        _integrations,
        _process_group,
        _safetensors,
        _settings,
        tpu,
    )

    _C.set_library_folders(library_folders())
    _C.set_devices(*_settings.visible_devices())

    torch.utils.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", tpu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    sys.modules["torch.tpu.amp"] = tpu.amp
    sys.modules["torch.tpu.memory"] = tpu.memory
    sys.modules["torch.tpu.random"] = tpu.random
    sys.modules["torch.tpu.distributed"] = tpu.distributed
    _process_group.install()
    _safetensors.install()
    _default_compiler.install()
    _integrations.install()
    _google_name.install()
    if _settings.answers_to_cuda():
        from torch_torus import compat

        compat.enable_cuda()
