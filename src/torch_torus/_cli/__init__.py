"""The `torus` command."""

import argparse
import sys
from importlib import metadata

from torch_torus import _doctor, _installation
from torch_torus._cli import cache, install_vllm, launch, plan, run, selftest, train


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torus", description="A PyTorch backend for TPUs.")
    version = metadata.version(_installation.DISTRIBUTION)
    parser.add_argument("--version", action="version", version=f"torus {version}")
    parser.set_defaults(status_on_error=1)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check the installation, and run a small program")
    doctor.set_defaults(run=lambda _: _doctor.run())
    for command in selftest, run, plan, cache, train, launch, install_vllm:
        command.add_to(commands)
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    try:
        return int(arguments.run(arguments))
    except (OSError, ValueError, RuntimeError) as error:
        print(f"torus: {error}", file=sys.stderr)
        return int(arguments.status_on_error)
    except KeyboardInterrupt:
        return 130
