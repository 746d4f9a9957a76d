"""Finds the packages that the extension is built against, without importing them."""

import runpy
import site
import sys
import sysconfig
from pathlib import Path


def find_package(relative: str) -> Path | None:
    """Looks in the environment that is being installed into, and then in the build's own.

    pip hides the former during a build, but its torch is the one that the extension must match,
    and a second copy would be gigabytes.
    """
    roots = [sysconfig.get_path("platlib"), *sys.path]
    if site.ENABLE_USER_SITE:
        roots.insert(0, site.getusersitepackages())
    roots += site.getsitepackages()
    candidates = (Path(root, relative) for root in roots)
    return next((path for path in candidates if (path / "include").is_dir()), None)


def _require(relative: str) -> Path:
    path = find_package(relative)
    if path is None:
        sys.exit(f"{relative} is not installed for {sys.executable}")
    return path


def _answer(fact: str) -> str:
    if fact == "pjrt-dir":
        return str(_require("xla_plugins/xla_cpu_pjrt"))
    if fact == "torch-dir":
        return str(_require("torch"))
    if fact == "torch-version":
        return str(runpy.run_path(str(_require("torch") / "version.py"))["__version__"])
    sys.exit(f"unknown fact: {fact}")


if __name__ == "__main__":
    print(_answer(sys.argv[1]))
