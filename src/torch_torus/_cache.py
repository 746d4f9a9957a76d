"""Secures, looks at and clears the compilation cache, whose entries the engine writes."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_torus import _settings


class Usage(NamedTuple):
    programs: int
    bytes: int

    def __str__(self) -> str:
        return f"{self.programs} program{'' if self.programs == 1 else 's'}, {readable(self.bytes)}"


def readable(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def secure_default_directory() -> str | None:
    """Leaves the default folder, if it is in use, to its owner alone. Returns why it cannot be."""
    if not _settings.cache_is_private():
        return None
    directory = _settings.cache_directory()
    with contextlib.suppress(OSError):  # A folder that cannot be written costs only the compiles.
        for folder in (*reversed(directory.parents), directory):
            if not folder.exists():
                folder.mkdir(stat.S_IRWXU, exist_ok=True)
        status = directory.stat()
        if status.st_uid != os.geteuid():
            return (
                f"{directory} belongs to another user, so it is not used as the cache, and each "
                "run compiles anew. Set TORUS_CACHE_DIR to a folder that you trust."
            )
        directory.chmod(stat.S_IMODE(status.st_mode) & stat.S_IRWXU)
    return None


def _is_ours_alone(entry: Path) -> bool:
    """The engine's test of an entry in the default folder."""
    status = entry.lstat()
    writable = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not writable


def drop_untrusted(directory: Path) -> None:
    for path, _ in entries(directory):
        with contextlib.suppress(FileNotFoundError):
            if not _is_ours_alone(path):
                path.unlink()


def entries(directory: Path) -> Iterator[tuple[Path, int]]:
    for path in directory.glob("*.torus"):
        with contextlib.suppress(FileNotFoundError):  # Another process may evict it meanwhile.
            yield path, path.stat().st_size


def usage(directory: Path) -> Usage:
    sizes = [size for _, size in entries(directory)]
    return Usage(len(sizes), sum(sizes))


def clear(directory: Path) -> Usage:
    """Deletes only our own entries, and is safe while other processes use them."""
    found = list(entries(directory))
    for path, _ in found:
        path.unlink(missing_ok=True)
    return Usage(len(found), sum(size for _, size in found))
