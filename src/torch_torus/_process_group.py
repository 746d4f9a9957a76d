"""Registers "tpu_dist" with `torch.distributed`, and makes its groups."""

import atexit
import functools
import os
import sys
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from torch_torus import _C, _imports, _libtpu, _platforms, _settings

_NAMES = ("tpu_dist", "tpu")
_PROCESS = uuid.uuid4().hex

is_rehearsed = False
"""Whether this rank plays its part alone, for a plan."""


def _are_connected(store: Any, rank: int, size: int) -> bool:
    """Whether the plugin links the ranks' devices: libtpu does, and any does within a process."""
    if _settings.device_count() == 1:
        return _platforms.is_tpu()
    store.set(f"torus/process/{rank}", _PROCESS)
    return all(store.get(f"torus/process/{other}").decode() == _PROCESS for other in range(size))


def _world() -> Any:
    world: Any = dist.group.WORLD
    device = torch.device("tpu")
    return world._get_backend(device) if device in world._device_types else None


@functools.cache
def _finish_at_exit() -> None:
    """A rank may end while the others still need its part of a collective."""
    process = os.getpid()

    def finish() -> None:
        # After an uncaught error, they are better told at once.
        if os.getpid() == process and not hasattr(sys, "last_value"):
            _C.finish_collectives()

    atexit.register(finish)


def _connect(store: Any, rank: int, members: list[int], timeout: timedelta) -> Any:
    size, is_world = len(members), not dist.is_initialized()
    world = None if is_world else _world()
    if is_rehearsed:
        return _C.rehearsed_process_group(rank, members, is_world, world)
    if size > 1 and _libtpu.has_started_alone:
        raise RuntimeError(
            "This process opened its TPU before it knew of the other ranks, and cannot join them. "
            "Call init_process_group before anything uses the device, or start it with torchrun."
        )
    connected = _are_connected(store, rank, size)

    def new_gloo(name: str) -> Any:
        return dist.ProcessGroupGloo(PrefixStore(name, store), rank, size, timeout)

    gloo = new_gloo("gloo")
    return _C.process_group(
        gloo=gloo,
        gloo_for_host=gloo if connected else new_gloo("gloo for the host"),
        store=store,
        members=members,
        connected=connected,
        is_world=is_world,
        world=world,
    )


def _create(options: Any, _: object) -> Any:
    members = options.global_ranks_in_group or list(range(options.group_size))
    backend = _connect(options.store, options.group_rank, members, options.timeout)
    # With no backend named, PyTorch would serve only the accelerator's tensors.
    group = options.process_group
    if torch.device("cpu") not in group._device_types:
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    _C.set_connector(_connect)
    _finish_at_exit()
    return backend


def _leave_other_backends_unbound() -> None:
    """A group inherits the world's `device_id`, and PyTorch fails if it cannot serve the device."""
    make = dist.distributed_c10d._new_process_group_helper

    @functools.wraps(make)
    def unbound(*args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("device_id"), "type", None) == "tpu":
            served = dist.distributed_c10d.BackendConfig(args[3]).get_device_backend_map()
            if "tpu" not in served:
                kwargs["device_id"] = None
        return make(*args, **kwargs)

    dist.distributed_c10d._new_process_group_helper = unbound


def _adapt_dtensor(_: object) -> None:
    from torch_torus import _dtensor_attention

    _dtensor_attention.install()


def register(name: str) -> None:
    dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu", "cpu"])


def install() -> None:
    _leave_other_backends_unbound()
    _imports.after("torch.distributed.tensor", _adapt_dtensor)
    _imports.after("torch.distributed.fsdp", lambda _: _C.register_fsdp_kernels())
    for name in _NAMES:
        register(name)
