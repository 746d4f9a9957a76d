"""A case is one entry of a database in one variant, named as in `op/add/float32`."""

import contextlib
import time
import warnings

import torch
from support import exact_sizes

from conformance import modules, operators, optimizers, rewritten

SUITES = {"op": operators, "module": modules, "optimizer": optimizers, "rewritten": rewritten}
DOUBLES = {"complex128", "float64-bits", "float64-decomposition"}


def every_case(prefixes=("op", "module", "optimizer")):
    return [
        f"{prefix}/{name}/{variant}"
        for prefix in prefixes
        for name in SUITES[prefix].ENTRIES
        for variant in SUITES[prefix].variants(name)
    ]


def run(case, limit=None):
    """The outcome of `case` on at most `limit` samples, as plain data."""
    prefix, name, variant = case.split("/")
    started = time.monotonic()
    torch.tpu.reset_stats()
    # Samples differ in size, so whether they were padded would depend on the cases before.
    with warnings.catch_warnings(), exact_sizes():
        warnings.simplefilter("ignore")
        try:
            problems, compared = SUITES[prefix].check(name, variant, limit)
            torch.tpu.synchronize()
        except Exception as error:
            problems, compared = {"raised": f"{type(error).__name__}: {str(error)[:300]}"}, 0
            with contextlib.suppress(Exception):
                torch.tpu.synchronize()
    # On a TPU, an op that breaks a rule on doubles falls back.
    for finding in torch.tpu.report().findings:
        if finding.is_error or (finding.effect == "may be refused" and finding.rule not in DOUBLES):
            problems[finding.rule] = f"{finding.op}: {finding.text}"
    return {
        "case": case,
        "problems": problems,
        "compared": compared,
        # An invalid call has no result, so where its error comes from does not matter.
        "fallbacks": [] if variant == "errors" else sorted(torch.tpu.stats()["fallbacks"]),
        "seconds": round(time.monotonic() - started, 2),
    }
