"""The `torus` command."""

import argparse
import sys
from importlib import metadata

from torch_torus import _cache, _doctor, _installation, _settings


def _run_cache(arguments: argparse.Namespace) -> int:
    directory = _settings.cache_directory()
    if arguments.action == "clear":
        print(f"Removed {_cache.clear(directory)} from {directory}")
    else:
        limit = _cache.readable(_settings.cache_bytes())
        print(f"{directory}: {_cache.usage(directory)} of {limit}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torus", description="A PyTorch backend for TPUs.")
    version = metadata.version(_installation.DISTRIBUTION)
    parser.add_argument("--version", action="version", version=f"torus {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check the installation, and run a small program")
    doctor.set_defaults(run=lambda _: _doctor.run())

    cache = commands.add_parser("cache", help="show or clear the compilation cache")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.set_defaults(run=_run_cache)
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    try:
        return int(arguments.run(arguments))
    except (OSError, ValueError) as error:
        print(f"torus: {error}", file=sys.stderr)
        return 1
