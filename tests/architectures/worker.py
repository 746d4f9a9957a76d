"""`python -m architectures.worker DEVICE FOLDER` runs the architectures that it is sent.

On the CPU it finds a model and inputs that work, and saves the results. On the device it compares.
"""

import itertools
import sys
import time
import warnings
from pathlib import Path

import sweep
import torch
import transformers
from support import relative_errors
from torch.utils._pytree import tree_leaves

from architectures import shrink

# Enough of an embedding's gradient to hold the rows of the ids that are used.
KEPT_ELEMENTS = 1 << 16


def evaluate(model, inputs, device):
    torch.manual_seed(0)
    model.to(device).zero_grad()
    results = tree_leaves(model(**{name: x.to(device) for name, x in inputs.items()}))
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.is_floating_point()]
    weights = torch.Generator().manual_seed(0)
    terms = [
        (x * torch.randn(x.shape, generator=weights).to(x)).sum()
        for x in outputs
        if x.requires_grad
    ]
    sum(terms).backward()
    found = [(name, x.grad) for name, x in model.named_parameters() if x.grad is not None]
    return {
        "output": {str(i): x.detach().cpu() for i, x in enumerate(outputs)},
        "gradient": {name: x.cpu().flatten()[:KEPT_ELEMENTS].clone() for name, x in found},
    }


def worst_error(actual, expected, part):
    errors = relative_errors(actual[part], expected[part])
    return max(
        ((error if error == error else float("inf"), name) for name, error in errors.items()),
        default=(0, ""),
    )


def reference(model_type, file):
    failures = []
    for number, (model, inputs) in enumerate(shrink.candidates(model_type, failures)):
        try:
            before = torch.manual_seed(0).get_state()
            expected = evaluate(model, inputs, "cpu")
            if not torch.equal(before, torch.get_rng_state()):
                raise ValueError("it draws random numbers even in eval mode")
            if not all(x.isfinite().all() for x in tree_leaves(expected)):
                raise ValueError("its results are not finite")
        except Exception as error:
            failures.append(error)
            continue
        torch.save(expected | {"candidate": number, "inputs": inputs}, file)
        return {}
    return {"cpu": repr(failures[0])[:200] if failures else "no input suits it"}


def comparison(model_type, file):
    expected = torch.load(file)
    model, _ = next(
        itertools.islice(shrink.candidates(model_type, []), expected["candidate"], None)
    )
    actual = evaluate(model, expected["inputs"], "tpu")
    shapes = [[x.shape for x in each["output"].values()] for each in (actual, expected)]
    if shapes[0] != shapes[1]:
        return {"output": "its shape differs"}
    problems = {}
    for part, limit in ("output", 1e-4), ("gradient", 1e-3):
        error, name = worst_error(actual, expected, part)
        if error > limit:
            problems[part] = f"{name} is off by {error:.1e}"
    return problems


def main(device, folder):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    def run(model_type):
        started = time.monotonic()
        if device == "tpu":
            torch.tpu.reset_stats()
        try:
            check = reference if device == "cpu" else comparison
            problems = check(model_type, Path(folder) / f"{model_type}.pt")
        except Exception as error:
            problems = {"raised": repr(error)[:300]}
        fallbacks = sorted(torch.tpu.stats()["fallbacks"]) if device == "tpu" else []
        seconds = round(time.monotonic() - started, 2)
        return {
            "case": model_type,
            "problems": problems,
            "fallbacks": fallbacks,
            "seconds": seconds,
        }

    sweep.serve(run)


if __name__ == "__main__":
    main(*sys.argv[1:])
