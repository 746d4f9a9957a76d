"""`torus doctor`: what is installed, whether it works, and how to mend it."""

import platform
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata

import torch

from _torus_startup import hardware, wanted
from torch_torus import _activation, _cache, _installation, _platforms, _settings


def _versions() -> str:
    if _activation.problem is not None:
        raise RuntimeError(f"Torus is off: {_activation.problem}")
    return (
        f"Torus {metadata.version(_installation.DISTRIBUTION)}, torch {torch.__version__}, "
        f"Python {platform.python_version()}"
    )


def _hardware() -> str:
    if chips := hardware.find_chips():
        return f"{len(chips)} x TPU {chips[0].generation}"
    if not wanted():
        return "a GPU and no TPU, so Torus needs `import torch_torus` or TORUS_PLATFORM to turn on"
    return "no TPU"


def _platform() -> str:
    chosen = _platforms.choose()
    return f"{chosen.name}, from {chosen.plugin}"


def _cache_state() -> str:
    directory, limit = _settings.cache_directory(), _settings.cache_bytes()
    if limit == 0:
        return "off, since TORUS_CACHE_SIZE is 0"
    if problem := _cache.secure_default_directory():
        raise RuntimeError(problem)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        raise RuntimeError(
            f"{directory} cannot be written ({error.strerror}), so each run compiles anew. "
            "Set TORUS_CACHE_DIR to a folder that can."
        ) from None
    return f"{directory}: {_cache.usage(directory)} of {_cache.readable(limit)}"


def describe_runtime() -> str:
    from torch_torus import _C, tpu

    tpu.init()
    attributes = _C.plugin_attributes()

    def version(key: str) -> str:
        parts = attributes.get(key)
        return ".".join(map(str, parts)) if isinstance(parts, list) else "unknown"

    return (
        f"{tpu.get_device_name()}, {_cache.readable(tpu.get_device_properties().total_memory)}; "
        f"PJRT {version('pjrt_version')}, StableHLO {version('stablehlo_current_version')}"
    )


def _program() -> str:
    from torch_torus import tpu

    def gradient(device: str) -> torch.Tensor:
        x = torch.linspace(-1, 1, 64).view(8, 8).to(device).requires_grad_()
        return torch.autograd.grad((x @ x).tanh().sum(), x)[0].cpu()

    error = (gradient("tpu") - gradient("cpu")).abs().max().item()
    if not error < 1e-4:
        raise RuntimeError(
            f"a gradient differs from the CPU's by {error}. Run `torus cache clear`, and unset "
            "XLA_FLAGS and LIBTPU_INIT_ARGS."
        )
    return f"a forward and backward pass matches the CPU, in {tpu.stats()['launches']} launches"


def run() -> int:
    """Prints a line for each check, and returns the exit status."""
    # A check that later ones rest on ends the run if it fails.
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("versions", _versions, True),
        ("hardware", _hardware, False),
        ("cache", _cache_state, False),
        ("platform", _platform, True),
        ("runtime", describe_runtime, True),
        ("program", _program, True),
    ]
    status = 0
    for name, check, essential in checks:
        try:
            print(f"ok    {name:<9} {check()}")
        except (RuntimeError, ValueError, OSError) as error:
            print(f"FAIL  {name:<9} {error}")
            status = 1
            if essential:
                break
        sys.stdout.flush()
    return status
