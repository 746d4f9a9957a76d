"""What each case should do: match natively, unless `exceptions.toml` says otherwise."""

import os
import tomllib
from pathlib import Path

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())["exception"]


def covers(exception, case):
    entry, _, variant = case.removeprefix("op/").rpartition("/")
    listed = variant in exception["variants"] if "variants" in exception else variant != "errors"
    return listed and entry in exception["entries"]


def exception_for(case):
    prefix, name, _ = case.split("/")
    if prefix == "rewritten":
        case = f"op/{name}/float32"
    platform = os.environ.get("TORUS_PLATFORM", "cpu")
    here = (each for each in EXCEPTIONS if each.get("platform", platform) == platform)
    return next((exception for exception in here if covers(exception, case)), None)


def surprise(outcome):
    """How the outcome departs from the table, or None."""
    exception = exception_for(outcome["case"])
    kind = exception["kind"] if exception else None
    if outcome["problems"]:
        return None if kind in ("missing", "differs") else str(outcome["problems"])
    if outcome["fallbacks"]:
        return None if kind == "fallback" else f"falls back for {', '.join(outcome['fallbacks'])}"
    if outcome["case"].startswith("rewritten/"):
        return None  # The exception is eager's, and only some samples may show it.
    return f'passes natively, but is listed as "{kind}"' if kind else None


def unused(cases):
    """The entries of the table that stand for no case."""
    return [
        entry
        for exception in EXCEPTIONS
        for entry in exception["entries"]
        if not any(covers(exception | {"entries": [entry]}, case) for case in cases)
    ]
