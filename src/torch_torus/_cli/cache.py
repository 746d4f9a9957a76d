"""`torus cache`."""

import argparse
import os
import pickle
from pathlib import Path
from typing import Any

from torch_torus import _cache, _cache_sharing, _script, _settings, _targets, _tpu_compiler
from torch_torus._cli import plan
from torch_torus._planner import planning

_WIDTHS = [768, 1024, 2048, 4096]


def _compile_kernels(targets: list[str], widths: list[int], directory: Path) -> _cache.Usage:
    before = _cache.usage(directory)
    words = tuple(map(str, widths))
    script = _script.Script("torch_torus._planner.common_kernels", words, is_module=True)
    for made in planning.make_plans(pickle.dumps(script), targets, save_cache=directory):
        if refused := [program for program in made.programs if program.refusal]:
            raise RuntimeError(f"{refused[0].name} for {made.target}: {refused[0].refusal}")
    after = _cache.usage(directory)
    return _cache.Usage(after.programs - before.programs, after.bytes - before.bytes)


def _warm(targets: list[str], widths: list[int], directory: Path) -> None:
    if min(widths) < 1:
        raise ValueError(f"Widths must be positive, but are {widths}.")
    tpus = [name for name in targets if _targets.parse(name).is_tpu]
    obstacle = _tpu_compiler.obstacle() if tpus else None
    if possible := [name for name in targets if not (obstacle and name in tpus)]:
        print(f"Added {_compile_kernels(possible, widths, directory)} to {directory}")
    if obstacle:
        raise RuntimeError(f"Nothing was compiled for {', '.join(tpus)}. {obstacle}")


def _keep_private(action: str, directory: Path) -> None:
    if problem := _cache.secure_default_directory():
        raise RuntimeError(problem)
    # A copy of what others could have written would be trusted wherever it arrived.
    _cache.drop_untrusted(directory)
    if action in ("warm", "unpack", "pull"):
        os.umask(0o077)


def _run(arguments: argparse.Namespace) -> int:
    directory = _settings.cache_directory()
    if _settings.cache_is_private() and arguments.action not in (None, "show", "clear"):
        _keep_private(arguments.action, directory)
    match arguments.action:
        case "clear":
            print(f"Removed {_cache.clear(directory)} from {directory}")
        case "warm":
            _warm(arguments.target, arguments.widths, directory)
        case "pack":
            print(f"Packed {_cache_sharing.pack(directory, arguments.url)} into {arguments.url}")
        case "unpack":
            print(f"Added {_cache_sharing.unpack(arguments.url, directory)} to {directory}")
        case "push":
            print(f"Added {_cache_sharing.copy(str(directory), arguments.url)} to {arguments.url}")
        case "pull":
            print(f"Added {_cache_sharing.copy(arguments.url, str(directory))} to {directory}")
        case _:
            limit = _cache.readable(_settings.cache_bytes())
            print(f"{directory}: {_cache.usage(directory)} of {limit}")
    return 0


def add_to(commands: Any) -> None:
    parser = commands.add_parser("cache", help="show, fill, share or clear the compilation cache")
    parser.set_defaults(run=_run)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("show", help="its place and size (the default)")
    actions.add_parser("clear", help="delete its entries")
    warm = actions.add_parser("warm", help="compile common kernels for a target")
    plan.add_target_argument(warm)
    warm.add_argument(
        "--widths", type=int, nargs="+", default=_WIDTHS, help="hidden sizes (%(default)s)"
    )
    for action, place, text in [
        ("pack", "FILE", "write its entries into one file"),
        ("unpack", "FILE", "add the entries of such a file"),
        ("push", "FOLDER", "copy its entries to a folder or a bucket"),
        ("pull", "FOLDER", "add the entries of a folder or a bucket"),
    ]:
        shared = actions.add_parser(action, help=text)
        shared.add_argument("url", metavar=place, help="a path, or a URL such as gs://bucket/name")
