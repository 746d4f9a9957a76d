"""Finds accelerators by reading files, without opening a device or loading a driver."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
VISIBILITY_VARIABLES = ("TPU_VISIBLE_DEVICE_PATHS", "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")
"""The first that is set counts."""

_GOOGLE = "0x1ae0"
# Google's other PCI devices, such as its network card, share the vendor.
_GENERATIONS = {
    "0x0027": "v2 or v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "v7",
    "0x007c": "v8t",
    "0x0083": "v8i",
}


class Chip(NamedTuple):
    """One TPU on the PCI bus."""

    generation: str
    node: Path | None
    """The device file, if this process can see it."""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _node_of(device: Path) -> Path | None:
    # v4 has a driver of its own, and later chips use VFIO.
    nodes = [ROOT / "dev" / entry.name for entry in device.glob("accel/accel*")]
    if (device / "iommu_group").is_symlink():
        nodes.append(ROOT / "dev/vfio" / (device / "iommu_group").readlink().name)
    nodes += [ROOT / "dev/vfio/devices" / entry.name for entry in device.glob("vfio-dev/vfio*")]
    # A sandbox may put plain files in the place of the devices that it withholds.
    return next(filter(Path.is_char_device, nodes), None)


def find_chips() -> list[Chip]:
    chips = []
    for device in sorted((ROOT / "sys/bus/pci/devices").glob("*")):
        if _read(device / "vendor") != _GOOGLE:
            continue
        if generation := _GENERATIONS.get(_read(device / "device")):
            chips.append(Chip(generation, _node_of(device)))
    return chips


def nodes_of(chips: list[Chip]) -> list[Path]:
    return [chip.node for chip in chips if chip.node is not None]


def visible_devices(chips: list[Chip], environ: Mapping[str, str]) -> list[str]:
    """The numbers of those that `environ` lets a process choose from."""
    nodes = list(map(str, nodes_of(chips)))
    variable = next(filter(environ.get, VISIBILITY_VARIABLES), None)
    if variable is None:
        return list(map(str, range(len(nodes))))
    listed = [entry.strip() for entry in environ[variable].split(",")]
    if variable != VISIBILITY_VARIABLES[0]:
        return listed
    if unknown := [path for path in listed if path not in nodes]:
        raise ValueError(f"{variable} has {unknown[0]!r}, but the TPU's files are {nodes}.")
    return [str(nodes.index(path)) for path in listed]


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # NVIDIA, AMD, and either under Windows' subsystem for Linux.
    return any((ROOT / "dev" / node).exists() for node in ("nvidiactl", "kfd", "dxg"))
