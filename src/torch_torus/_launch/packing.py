"""The files that a TPU VM is sent."""

import os
import shlex
import subprocess
import tarfile
from importlib import metadata
from pathlib import Path

from torch_torus import _installation

_CLUTTER = {".git", ".venv", ".env", "__pycache__", "build", "runs", "wandb"}


def _files_in(folder: Path) -> list[Path]:
    """Less what git ignores. Where it is no repository, less the usual clutter."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.check_output(listing, cwd=folder, stderr=subprocess.DEVNULL)
        files = [Path(os.fsdecode(name)) for name in names.split(b"\0") if name]
    except (OSError, subprocess.CalledProcessError):
        found = (each.relative_to(folder) for each in folder.rglob("*"))
        files = [each for each in found if not _CLUTTER & set(each.parts)]
    return [each for each in files if (folder / each).is_file()]


def _checkout() -> Path | None:
    source = _installation.source()
    return Path(source) if source and Path(source).is_dir() else None


def pack_code(path: Path) -> None:
    """This folder as `code`, and as `torus` the checkout that we were installed from, if any."""
    with tarfile.open(path, "w:gz", dereference=True) as archive:
        for name, folder in {"code": Path(), "torus": _checkout()}.items():
            if folder is not None:
                for file in _files_in(folder):
                    archive.add(folder / file, Path(name, file))


def pack_secrets(path: Path, names: list[str]) -> None:
    path.touch(0o600)
    path.write_text("".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in names))


def install_command() -> str:
    """Installs the Torus that this is, and the code's own requirements, into `venv`."""
    name, source = _installation.DISTRIBUTION, _installation.source()
    pinned = f" @ {source}" if source else f"=={metadata.version(name)}"
    torus = "./torus[tpu,train]" if _checkout() else f"{name}[tpu,train]{pinned}"
    return (
        "([ -f /usr/include/xxhash.h ]"
        " || (sudo apt-get update -qq && sudo apt-get install -y -qq libxxhash-dev))"
        " && python3 -m pip install -q --user uv"
        " && python3 -m uv venv -q --allow-existing -p 3.12 venv"
        f" && python3 -m uv pip install -q -p venv --reinstall-package {name} {shlex.quote(torus)}"
        " $([ -f code/requirements.txt ] && echo -r code/requirements.txt)"
    )
