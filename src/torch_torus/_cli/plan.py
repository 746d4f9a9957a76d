"""`torus plan`."""

import argparse
import pickle
import shlex
from pathlib import Path
from typing import Any

from torch_torus import _targets
from torch_torus._cli import run, train
from torch_torus._planner import page, planning, report, serving


def add_target_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        required=True,
        action="extend",
        type=lambda names: names.split(","),
        help="such as v6e-8, v5p-128, 7x-64, cpu or cuda; several with commas",
    )


def _check_writable(path: Path | None) -> None:
    if path is not None and (path.is_dir() or not path.absolute().parent.is_dir()):
        raise ValueError(f"{path} is a folder, or is in one that does not exist.")


def _plan_script(arguments: argparse.Namespace, **settings: Any) -> list[report.Plan]:
    script = run.script_in(arguments)
    devices = [_targets.parse(name).devices for name in arguments.target]
    work = pickle.dumps(train.as_script(script, devices))
    plans = planning.make_plans(work, arguments.target, steps=arguments.steps, **settings)
    print(report.as_text(plans))
    if arguments.html:
        html = page.as_html(plans, shlex.join([script.name, *script.arguments]))
        arguments.html.write_text(html, encoding="utf-8", errors="backslashreplace")
    return plans


def _plan_server(arguments: argparse.Namespace, **settings: Any) -> list[serving.ServingPlan]:
    if arguments.html:
        raise ValueError("--serve has no --html.")
    command = [arguments.serve, *run.words_in(arguments)]
    plans = serving.make_plans(command, arguments.target, **settings)
    print(*plans, sep="\n\n")
    return plans


def _plan(arguments: argparse.Namespace) -> int:
    _check_writable(arguments.json)
    _check_writable(arguments.html)
    plans = (_plan_server if arguments.serve else _plan_script)(
        arguments,
        timeout=arguments.timeout,
        compile=not arguments.no_compile,
        save_cache=arguments.save_cache,
    )
    if arguments.json:
        arguments.json.write_text(report.as_json(plans))
    if arguments.save_cache and not all(plan.compiled for plan in plans):
        return 2
    return 0 if all(plan.fits for plan in plans) else 1


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="rehearse a script: does it fit, how fast is it, and what to change",
        epilog="The status is 0 if it fits or may fit every target, 1 if not, and 2 if a plan "
        "could not be made or its cache could not be saved.",
    )
    add_target_argument(parser)
    parser.add_argument(
        "--serve", metavar="MODEL", help="plan vLLM's server for it; its options follow --"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the plan as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the plan as a page")
    parser.add_argument("--save-cache", type=Path, metavar="DIR", help="keep the executables")
    parser.add_argument("--no-compile", action="store_true", help="use only Torus's own estimates")
    parser.add_argument(
        "--steps", type=int, default=planning.DEFAULT_STEPS, help="to rehearse (%(default)s)"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=planning.DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for one step, with the set-up in the first (%(default)g)",
    )
    run.add_script_arguments(parser)
    parser.set_defaults(run=_plan, status_on_error=2)
