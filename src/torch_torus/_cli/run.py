"""`torus run`."""

import argparse
import os
import sys
from typing import Any

from torch_torus import _audit, _runtime, _script, compat
from torch_torus.tpu._report import report


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cuda", action="store_true", help='let "cuda" mean the device')
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m")
    # As one list, since argparse would drop a "--" that follows the script's name.
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ...",
        help="it gets all that follows it",
    )


def words_in(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    return words[1:] if words[:1] == ["--"] else words


def script_in(arguments: argparse.Namespace) -> _script.Script:
    words = words_in(arguments)
    if not words:
        raise ValueError("Name a script to run.")
    script = _script.Script(words[0], tuple(words[1:]), arguments.module)
    script.check()
    if arguments.cuda:
        os.environ["TORUS_CUDA"] = "1"  # For whichever process runs it.
    return script


def _run(arguments: argparse.Namespace) -> int:
    script = script_in(arguments)
    process = os.getpid()
    if arguments.xla and arguments.cuda:
        raise ValueError("Give --cuda or --xla, and not both.")
    if arguments.cuda:
        compat.enable_cuda()
    if arguments.xla:
        compat.enable_xla()
    _runtime.is_audited = arguments.check
    differs = False
    try:
        script()
    except SystemExit as ending:
        if ending.code:
            raise
    except Exception as error:
        _script.print_failure(error)
        return 1
    finally:
        if os.getpid() == process:
            sys.stdout.flush()
            is_first = os.environ.get("RANK", "0") == "0"
            if is_first:
                print(report(), file=sys.stderr)
            if arguments.check:
                text, differs = _audit.summary()
                if is_first or differs:
                    print(text, file=sys.stderr)
    return int(differs)


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run", help="run a script, and list its compiles, host reads and fallbacks by line"
    )
    parser.add_argument("--xla", action="store_true", help="provide torch_xla")
    parser.add_argument(
        "--check",
        action="store_true",
        help="run each new program op by op on the CPU too, and name the line where they part",
    )
    add_script_arguments(parser)
    parser.set_defaults(run=_run)
