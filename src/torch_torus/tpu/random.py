"""Seeds and generator states, as in `torch.cuda.random`. None of these opens the device."""

from collections.abc import Iterable

import torch
from torch.types import Device

from torch_torus import _C
from torch_torus.tpu._devices import current_device, device_count, index_of

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generator(device: Device = None) -> torch.Generator:
    return _C.default_generator(index_of(device))


def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    """16 bytes: the seed, and then the offset."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    _generator(device).set_state(new_state.cpu())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    # Under a launcher each index names this rank's device, so its own state goes last.
    for index, state in sorted(enumerate(new_states), key=lambda each: each[0] == current_device()):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    """Seeds the current device from the system's randomness."""
    _generator().seed()


def seed_all() -> None:
    """Gives every device one seed from the system's randomness."""
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()
