"""`torus selftest`."""

import argparse
from pathlib import Path
from typing import Any


def _selftest(arguments: argparse.Namespace) -> int:
    from torch_torus._selftest import runner

    return runner.run(arguments.output, arguments.only, arguments.timeout)


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "selftest",
        help="compare the device with the CPU for a few minutes, and write a file for a bug report",
        epilog="The status is 0 if no check failed, and else 1.",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("torus-selftest.json"),
        metavar="FILE",
        help="%(default)s",
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="such as ops/topk")
    parser.add_argument(
        "--timeout", type=float, default=180, metavar="SECONDS", help="for one check (%(default)g)"
    )
    parser.set_defaults(run=_selftest)
