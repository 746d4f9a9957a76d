"""Starting libtpu on one device, and explaining why that failed."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from _torus_startup import hardware
from _torus_startup.hardware import Chip
from torch_torus._chips import SPECIFICATIONS
from torch_torus._environment import temporarily

# With the barrier, processes that run different programs hang.
_FLAGS = {"xla_tpu_use_enhanced_launch_barrier": "--xla_tpu_use_enhanced_launch_barrier=false"}
# With ALTS between them, the processes of a slice hang. Not every libtpu has the flag.
_FLAGS_WITH_PEERS = {
    "slicebuilder_use_insecure_grpc": (
        "--slicebuilder_use_insecure_grpc=true --undefok=slicebuilder_use_insecure_grpc"
    )
}

has_started_alone = False
"""Whether libtpu was started with no word of other ranks, which it then cannot join."""


def _has_peers(environ: Mapping[str, str]) -> bool:
    return environ.get("WORLD_SIZE", "1") not in ("", "1") and "RANK" in environ


def _device_index(chips: list[Chip], environ: Mapping[str, str]) -> str:
    visible = hardware.visible_devices(chips, environ)
    if len(visible) == 1 and any(map(environ.get, hardware.VISIBILITY_VARIABLES)):
        return visible[0]  # A launcher has chosen for this rank.
    rank = environ.get("LOCAL_RANK", "0")
    if not rank.isdecimal() or int(rank) >= len(visible):
        raise RuntimeError(f"LOCAL_RANK is {rank!r}, but {len(visible)} TPU devices are visible.")
    return visible[int(rank)]


def flags(environ: Mapping[str, str], has_peers: bool) -> str:
    """The value for LIBTPU_INIT_ARGS. The user's own setting of a flag stands."""
    arguments = environ.get("LIBTPU_INIT_ARGS", "")
    needed = _FLAGS | _FLAGS_WITH_PEERS if has_peers else _FLAGS
    added = [text for name, text in needed.items() if name not in arguments]
    return " ".join([arguments, *added]).strip()


def startup_variables(chips: list[Chip], environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` so that libtpu takes one device, and joins the other ranks."""
    has_peers = _has_peers(environ)
    variables = {
        "ALLOW_MULTIPLE_LIBTPU_LOAD": environ.get("ALLOW_MULTIPLE_LIBTPU_LOAD", "1"),
        "LIBTPU_INIT_ARGS": flags(environ, has_peers),
    }
    if "TPU_PROCESS_BOUNDS" in environ:
        return variables  # A launcher has laid out a slice.

    index, generation = _device_index(chips, environ), chips[0].generation
    ones = "1,1,1,1" if SPECIFICATIONS[generation].devices_per_chip > 1 else "1,1,1"
    variables |= {
        "TPU_VISIBLE_DEVICES": index,
        "TPU_VISIBLE_CHIPS": index,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": ones,
        "TPU_CHIPS_PER_HOST_BOUNDS": ones,
    }
    if environ.get("TPU_VISIBLE_DEVICE_PATHS"):
        variables["TPU_VISIBLE_DEVICE_PATHS"] = str(hardware.nodes_of(chips)[int(index)])
    if has_peers:
        from torch_torus import _slices

        return variables | _slices.join(generation, int(index), environ)
    # A VM of a larger slice comes with bounds that would have us wait for the other hosts.
    return variables | {
        "TPU_PROCESS_BOUNDS": ones,
        "TPU_HOST_BOUNDS": ones,
        "SKIP_MEGASCALE_PJRT_CLIENT": "true",
    }


def holders(chips: list[Chip]) -> dict[Path, str]:
    """For each device file that another process has open, which process that is."""
    nodes = {os.path.realpath(node): node for node in hardware.nodes_of(chips)}
    held = {}
    for process in (hardware.ROOT / "proc").glob("[0-9]*"):
        if process.name == str(os.getpid()):
            continue
        try:
            for descriptor in (process / "fd").iterdir():
                if node := nodes.get(os.path.realpath(descriptor)):
                    command = (process / "cmdline").read_bytes().decode(errors="replace")
                    words = command.replace("\0", " ").strip()[:120]
                    held[node] = f"process {process.name} ({words})"
        except OSError:
            continue  # It has ended, or is another user's.
    return held


def _describe(held: dict[Path, str]) -> str:
    lines = "".join(f"\n  {node} is held by {process}" for node, process in sorted(held.items()))
    return (
        f"Another process is using the TPU, and a device serves one process at a time:{lines}\n"
        "Stop it, or choose a free device with TPU_VISIBLE_DEVICES."
    )


def _require_a_free_device(chips: list[Chip]) -> None:
    nodes = hardware.nodes_of(chips)
    if chips[0].generation not in SPECIFICATIONS:
        raise RuntimeError(
            f"Torus needs a TPU v4 or later, and this is a {chips[0].generation}. To run without "
            "it, set TORUS_PLATFORM=cpu."
        )
    if not nodes:
        raise RuntimeError(
            "The PCI bus shows a TPU, but there is no /dev/vfio or /dev/accel file for it. In a "
            "container, pass the devices in (docker run --privileged). To run without the TPU, "
            "set TORUS_PLATFORM=cpu."
        )
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        raise RuntimeError(
            f"This user may not open the TPU: it needs to read and write {nodes[0]}."
        )
    held = holders(chips)
    if all(node in held for node in nodes):
        raise RuntimeError(_describe(held))


def explain(error: Exception) -> str:
    held = holders(hardware.find_chips())
    if held:
        return f"{_describe(held)}\nlibtpu said: {error}"
    if "busy" in str(error).lower() or "already in use" in str(error).lower():
        return (
            "Another user's process, or one in another container, is using the TPU. "
            f"`sudo lsof /dev/vfio/* /dev/accel*` on the host names it.\nlibtpu said: {error}"
        )
    return f"libtpu could not start the TPU: {error}\nIts logs are in /tmp/tpu_logs."


def _place_without_launcher() -> dict[str, str]:
    """A worker that a script has started itself tells its place only to PyTorch."""
    place = {"LOCAL_RANK": str(torch.accelerator.current_device_index())}
    world: Any = dist.group.WORLD
    if world is not None and torch.device("tpu") in world._device_types:
        place |= {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    return place


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Sets the variables that libtpu reads as it starts. Raises if no device can be had.

    They are then taken back, or a child process or a second try would take them for a launcher's.
    """
    global has_started_alone
    chips, environ = hardware.find_chips(), _place_without_launcher() | dict(os.environ)
    _require_a_free_device(chips)
    with temporarily(startup_variables(chips, environ)):
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(explain(error)) from None
    has_started_alone = not _has_peers(environ) and "TPU_PROCESS_BOUNDS" not in environ
