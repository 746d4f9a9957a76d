"""The `TORUS_*` variables. A bad value raises at the device's first use, never at import."""

import os
import re
from pathlib import Path

MAX_CPU_DEVICES = 64
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _choice(name: str, choices: tuple[str, ...], default: str) -> str:
    value = _get(name).lower() or default
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but is {_get(name)!r}")
    return value


def _path(name: str) -> Path | None:
    return Path(_get(name)).expanduser().absolute() if _get(name) else None


def platform() -> str:
    return _get("TORUS_PLATFORM")


def eager_mode() -> str:
    # Google's backend has this variable for debug mode, and one for fused, which is our default.
    default = "debug" if _get("TORCH_TPU_LAUNCH_BLOCKING") == "1" else "fused"
    return _choice("TORUS_EAGER_MODE", ("debug", "strict", "fused", "lazy"), default)


def check_nans() -> bool:
    return _choice("TORUS_CHECK_NANS", ("0", "1"), "1") == "1"


def emulate_precision() -> bool:
    return _choice("TORUS_EMULATE_PRECISION", ("0", "1"), "0") == "1"


def dynamic_shapes() -> bool:
    return _choice("TORUS_DYNAMIC_SHAPES", ("0", "1"), "1") == "1"


def answers_to_cuda() -> bool:
    """It is read at import, so it is `check_cuda_switch` that refuses a bad value."""
    return _get("TORUS_CUDA") == "1"


def check_cuda_switch() -> None:
    _choice("TORUS_CUDA", ("0", "1"), "0")


def allow_fallback() -> bool:
    return _choice("TORUS_FALLBACK", ("warn", "error"), "warn") == "warn"


def device_count() -> int:
    text = _get("TORUS_CPU_DEVICES") or "1"
    if not text.isdecimal() or not 1 <= int(text) <= MAX_CPU_DEVICES:
        raise ValueError(f"TORUS_CPU_DEVICES must be from 1 to {MAX_CPU_DEVICES}, but is {text!r}")
    return int(text)


def visible_devices() -> tuple[int, int | None]:
    """How many indices there are, and under a launcher, the one that is this process's own."""
    rank, ranks = _get("LOCAL_RANK"), _get("LOCAL_WORLD_SIZE")
    if not _get("TORUS_CPU_DEVICES") and rank.isdecimal() and int(rank) < MAX_CPU_DEVICES:
        count = max(int(ranks) if ranks.isdecimal() else 0, int(rank) + 1)
        return min(count, MAX_CPU_DEVICES), int(rank)
    try:
        return device_count(), None
    except ValueError:
        return 1, None


def cache_directory() -> Path:
    # Unlike Path.home, expanduser does not raise for a user with no home, as in many containers.
    base = _path("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache")).absolute()
    return _path("TORUS_CACHE_DIR") or base / "torus"


def cache_is_private() -> bool:
    """A folder that the user names may be shared."""
    return _path("TORUS_CACHE_DIR") is None


def cache_bytes() -> int:
    text = _get("TORUS_CACHE_SIZE") or "4G"
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.upper())
    if match is None:
        raise ValueError(f"TORUS_CACHE_SIZE must be a size such as 500M or 4G, but is {text!r}")
    return min(int(float(match[1]) * _UNITS[match[2]]), 1 << 62)


def dump_directory() -> Path | None:
    return _path("TORUS_DUMP") or _path("TORUS_DUMP_DIR")


def xprof_directory() -> Path:
    given = _path("TORUS_XPROF_DIR") or _path("TORCH_TPU_PROFILER_OUTPUT_DIR")
    return given or Path("xprof").absolute()
