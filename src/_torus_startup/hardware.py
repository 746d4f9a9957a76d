"""Finds accelerators by reading files, without opening a device or loading a driver."""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")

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
    return next((node for node in nodes if node.exists()), None)


def find_chips() -> list[Chip]:
    chips = []
    for device in sorted((ROOT / "sys/bus/pci/devices").glob("*")):
        if _read(device / "vendor") != _GOOGLE:
            continue
        if generation := _GENERATIONS.get(_read(device / "device")):
            chips.append(Chip(generation, _node_of(device)))
    return chips


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # NVIDIA, AMD, and either under Windows' subsystem for Linux.
    return any((ROOT / "dev" / node).exists() for node in ("nvidiactl", "kfd", "dxg"))
