"""Opens the plugin, which the first tensor on the device causes."""

import atexit
import functools
import logging
import os
import threading
from pathlib import Path

from torch_torus import _C, _cache, _integrations, _libtpu, _platforms, _settings, _torch_hooks
from torch_torus._environment import temporarily

_MODES = ("debug", "strict", "fused", "lazy")
_opening = threading.Lock()

is_audited = False
"""Whether each program's first run is to be compared with the CPU plugin's."""


@functools.cache
def apply_environment() -> None:
    """Sets the switches from their variables, once, before code reads or changes them."""
    _settings.check_cuda_switch()
    mode, check_nans = _settings.eager_mode(), _settings.check_nans()
    _C.set_allow_fallback(_settings.allow_fallback())
    _C.set_emulate_precision(_settings.emulate_precision())
    _C.set_dynamic_shapes(_settings.dynamic_shapes())
    _C.set_mode(_MODES.index(mode))
    _C.set_check_nans(check_nans)


def _usable_cache_bytes() -> int:
    limit = _settings.cache_bytes()
    if limit > 0 and (problem := _cache.secure_default_directory()):
        logging.getLogger("torch_torus").warning("Torus: %s", problem)
        return 0
    return limit


def _compiler_settings(
    platform: _platforms.Platform, dump: Path | None = None, dry_run: bool = False
) -> _C.CompilerSettings:
    return _C.CompilerSettings(
        xla_flags=platform.xla_flags,
        cache_directory=os.fsencode(_settings.cache_directory()),
        cache_bytes=_usable_cache_bytes(),
        cache_is_private=_settings.cache_is_private(),
        plugin_identity=os.fsencode(_platforms.identity(platform)),
        dump_directory=os.fsencode(dump or ""),
        dry_run=dry_run,
    )


def _load(platform: _platforms.Platform, dry_run: bool) -> None:
    _C.start_autograd_threads()
    compiler = _compiler_settings(platform, _settings.dump_directory(), dry_run)
    if is_audited:
        reference = _platforms.cpu(1)
        compiler.audit_on(os.fsencode(reference.plugin), _compiler_settings(reference))
    plugin, traces = os.fsencode(platform.plugin), os.fsencode(_settings.xprof_directory())
    _C.open(plugin, platform.client_options, compiler, traces)


def open_runtime(dry_run: bool = False) -> None:
    """A dry run runs no program, and lists them for `take_rehearsal`."""
    with _opening:
        if _C.is_open():
            return
        apply_environment()
        platform = _platforms.choose()
        if _settings.device_count() > 1 and platform.name not in ("cpu", "plugin"):
            raise ValueError(f"TORUS_CPU_DEVICES is set, but the platform is {platform.name}")
        variables = _platforms.startup_variables(platform)
        with _libtpu.starting() if platform.name == "tpu" else temporarily(variables):
            _load(platform, dry_run)
        _C.set_hardware("tpu" if _platforms.rehearsed_generation else platform.name)
        atexit.register(_C.stop_at_exit)
        _torch_hooks.install()
        _integrations.install_for_device_tensors()

    if platform.name == "cpu" and not _settings.platform():
        logging.getLogger("torch_torus").warning(
            'Torus: no TPU was found, so "tpu" runs on XLA\'s CPU plugin. '
            "TORUS_PLATFORM=cpu hides this notice."
        )
