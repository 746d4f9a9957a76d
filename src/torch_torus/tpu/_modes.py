"""How ops are run: the eager mode and the precision of float32 products."""

import contextlib
import enum
from collections.abc import Callable, Iterator

from torch_torus import _C, _runtime


class EagerMode(enum.Enum):
    DEBUG = 0
    """One op at a time, waited for and checked."""
    STRICT = 1
    """One op at a time, asynchronously."""
    FUSED = 2
    """Many ops to a program. The default."""
    LAZY = 3
    """One program from each read or `synchronize` to the next, as in PyTorch/XLA."""

    # The names in Google's backend.
    DEFER_NEVER_AND_LAUNCH_BLOCKING = DEBUG
    DEFER_NEVER = STRICT
    DEFER_AND_FUSE = FUSED


class Precision(enum.Enum):
    """How many bfloat16 passes a TPU spends on a float32 matmul or convolution.

    The names are XLA's.
    """

    DEFAULT = 0
    """One, as for "medium"."""
    HIGH = 1
    """Three."""
    HIGHEST = 2
    """Six, which is what Torus makes unless it is told otherwise."""


def get_mode() -> EagerMode:
    _runtime.apply_environment()
    return EagerMode(_C.mode())


def set_mode(mode: EagerMode | str) -> None:
    if isinstance(mode, str):
        mode = EagerMode.__members__.get(mode.upper(), mode)
    if not isinstance(mode, EagerMode):
        raise ValueError(
            f'Expected an EagerMode, "debug", "strict", "fused" or "lazy", but got {mode!r}'
        )
    _runtime.apply_environment()
    _C.set_mode(mode.value)


def set_switch(name: str, setter: Callable[[bool], None], on: bool) -> None:
    if not isinstance(on, bool):
        raise TypeError(f"{name} must be True or False, but got {on!r}")
    _runtime.apply_environment()
    setter(on)


def get_check_nans() -> bool:
    _runtime.apply_environment()
    return _C.check_nans()


def set_check_nans(check: bool) -> None:
    set_switch("check_nans", _C.set_check_nans, check)


def get_emulate_precision() -> bool:
    _runtime.apply_environment()
    return _C.emulate_precision()


def set_emulate_precision(emulate: bool) -> None:
    set_switch("emulate_precision", _C.set_emulate_precision, emulate)


@contextlib.contextmanager
def set_eager_mode(mode: EagerMode | str) -> Iterator[None]:
    """A context in which the whole process, backward included, runs in `mode`."""
    previous = get_mode()
    set_mode(mode)
    try:
        yield
    finally:
        set_mode(previous)


@contextlib.contextmanager
def precision(level: Precision) -> Iterator[None]:
    """A context in which `level` overrides `torch.set_float32_matmul_precision`."""
    if not isinstance(level, Precision):
        raise TypeError(f"Expected a torch.tpu.Precision, but got {level!r}")
    previous = _C.exchange_precision(level.value)
    try:
        yield
    finally:
        _C.exchange_precision(previous)
