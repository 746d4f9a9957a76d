"""The checks of one OpInfo entry."""

import contextlib
import functools
import random
import re
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal import common_utils
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.opinfo import core
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_map

from conformance import freedom
from conformance.compare import (
    Mover,
    accumulated_tolerance,
    disagreement,
    gradients,
    in_float64,
    tensors_in,
)

# It looks for a unittest case, of which there is none, and takes longer than most samples do.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

ENTRIES = {op.full_name: op for op in database.op_db}
FULL_DTYPES = ["float32", "bfloat16", "int64", "bool"]
FORWARD_DTYPES = ["float16", "float64", "complex64", "int32", "int16", "int8", "uint8"]
# Samples that are recorded before any is read, so that they share programs.
BATCH = 24


def variants(name):
    op = ENTRIES[name]
    supported = op.supported_dtypes("cpu")
    dtypes = [each for each in FULL_DTYPES + FORWARD_DTYPES if getattr(torch, each) in supported]
    return dtypes + (["errors"] if op.error_inputs_func else [])


def _declared_tolerance(op, dtype):
    """The widest that PyTorch's own tests allow this op in this dtype, on any device."""
    rtol = atol = 0
    for entry in op.decorators:
        for decorator in getattr(entry, "decorators", [entry]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                given = decorator.d[dtype]
                rtol, atol = max(rtol, given.rtol), max(atol, given.atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return rtol, atol


def _tolerance(op, check, dtype):
    declared = _declared_tolerance(op, dtype)
    if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) and "gradient" not in check:
        return declared
    return tuple(map(max, declared, accumulated_tolerance(dtype)))


def call_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def _moved(op, call, device):
    args, kwargs = Mover(device)(call)
    # PyTorch wants this op's indices on the CPU, whatever the device.
    return ((args[0], *call[0][1:]) if op.name == "tensor_split" else args), kwargs


def _out_like(result, strided):
    """A tensor to be resized, or one of the right shape with gaps between its elements."""
    if not isinstance(result, torch.Tensor):
        return result
    if strided:
        return result.new_zeros([*result.shape, 2])[..., 1]
    return result.new_empty(0)


def _directly(op, args, kwargs):
    return op(*args, **kwargs)


class Evaluation:
    """What one sample gives on one device, as `results[check]`."""

    def __init__(self, op, call, device, run=_directly):
        self.op = op
        self.run = run
        self.device = device
        self.args, self.kwargs = _moved(op, call, device)
        self.results = {}

    def canonical(self, outputs):
        reduce = freedom.CANONICAL.get(self.op.full_name)
        return reduce(outputs, self.args, self.kwargs) if reduce else outputs

    def forward(self):
        self.outputs = self.run(self.op, self.args, self.kwargs)
        self.reduced = self.canonical(self.outputs)
        return self.reduced

    def gradient(self):
        found = gradients(self.reduced, (self.args, self.kwargs))
        if self.op.full_name in freedom.GRADIENT_FOLLOWS_TIES:
            return [each.flatten().sort().values for each in found]
        return found

    @torch.no_grad()
    def in_place(self):
        target = self.args[0].clone()
        returned = self.op.inplace_variant(target, *self.args[1:], **self.kwargs)
        return target, returned is target

    @torch.no_grad()
    def out(self, strided=False):
        out = tree_map(lambda result: _out_like(result, strided), self.outputs)
        self.op(*self.args, **self.kwargs, out=out if torch.is_tensor(out) else tuple(out))
        if strided and self.device == "cpu":
            # Several of the CPU's kernels ignore the strides of `out`. If it was not written at
            # all, that is a fault of PyTorch's on every device.
            for target, result in zip(tensors_in(out), tensors_in(self.outputs), strict=True):
                if target.any():
                    target.copy_(result)
        return self.canonical(out)

    def strided_out(self):
        return self.out(strided=True)


def _checks_for(op, sample, full):
    checks = ["forward"]
    if full and op.supports_autograd:
        checks.append("gradient")
    if full and op.supports_out:
        checks += ["out", "strided_out"]
    if full and op.inplace_variant and not sample.broadcasts_input:
        checks.append("in_place")
    return checks


class Comparison:
    """One call on the CPU and on the device. A form that the CPU refuses is left out."""

    def __init__(self, op, call, checks, label, run=_directly, device="tpu"):
        self.op, self.call, self.label = op, call, label
        self.problems = {}
        self.expected, self.actual = Evaluation(op, call, "cpu"), None
        before = torch.get_rng_state()
        for check in checks:
            with contextlib.suppress(Exception):
                self.expected.results[check] = getattr(self.expected, check)()
        self.is_random = not torch.equal(before, torch.get_rng_state())
        for check in self.expected.results:
            try:
                self.actual = self.actual or Evaluation(op, call, device, run)
                self.actual.results[check] = getattr(self.actual, check)()
            except Exception as error:
                self.problems[check] = f"{type(error).__name__}: {error}"
                break

    def exact(self, check):
        wide = Evaluation(self.op, in_float64(self.call), "cpu")
        with contextlib.suppress(Exception):
            forward = wide.forward()
            return forward if check == "forward" else getattr(wide, check)()
        return []

    def finish(self):
        for check, actual in self.actual.results.items() if self.actual else ():
            problem = disagreement(
                actual,
                self.expected.results[check],
                functools.partial(_tolerance, self.op, check),
                functools.cache(functools.partial(self.exact, check)),
                values=not (self.is_random or self.op.has_nondeterministic_output),
                strides=check != "gradient" and self.op.full_name not in freedom.CANONICAL,
            ) or self.layout_problem(check)
            if problem:
                self.problems[check] = problem
        return {check: f"{text[:300]} ({self.label})" for check, text in self.problems.items()}

    def layout_problem(self, check):
        if check != "forward" or self.op.full_name not in freedom.CANONICAL:
            return None
        return disagreement(self.actual.outputs, self.expected.outputs, None, values=False)


def samples(op, dtype, full, limit):
    differentiate = full and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    random.seed(0)
    numbered = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=differentiate)))
    if limit is not None and limit < len(numbered):
        numbered = random.Random(0).sample(numbered, limit)
    return numbered


def _comparisons(op, dtype, full, limit):
    for number, sample in samples(op, dtype, full, limit):
        checks = _checks_for(op, sample, full)
        yield "", Comparison(op, call_of(sample), checks, f"sample {number}")
        if full and all(x.layout == torch.strided for x in tensors_in(call_of(sample))):
            checks = [check for check in checks if "out" not in check]
            call = call_of(sample.noncontiguous())
            yield "noncontiguous ", Comparison(op, call, checks, f"sample {number}")


def _check_samples(op, dtype, full, limit):
    problems, waiting, compared = {}, [], 0

    def settle():
        for prefix, comparison in waiting:
            for check, text in comparison.finish().items():
                problems.setdefault(prefix + check, text)
        waiting.clear()

    for prefix, comparison in _comparisons(op, dtype, full, limit):
        compared += len(comparison.expected.results)
        waiting.append((prefix, comparison))
        if len(waiting) == BATCH:
            settle()
    settle()
    return problems, compared


def _error_of(op, call, device):
    try:
        args, kwargs = _moved(op, call, device)
        op(*args, **kwargs)
        torch.tpu.synchronize()
    except Exception as error:
        with contextlib.suppress(Exception):
            torch.tpu.synchronize()  # A late error of this call must not be taken for the next's.
        return error
    return None


def _is_expected(error, given):
    return isinstance(error, given.error_type) and re.search(given.error_regex, str(error))


def _valid_neighbours(op, call):
    """Calls that may share the recipe of `call`: only a number differs, or what overlaps."""

    leaves, structure = tree_flatten(call)
    neighbours = [[x.clone() if torch.is_tensor(x) else x for x in leaves]]
    for i, leaf in enumerate(leaves):
        for number in {int: [1], float: [0.5, 2.0]}.get(type(leaf), []):
            neighbours.append([*leaves[:i], number, *leaves[i + 1 :]])
    # The CPU would loop by a huge size.
    small = [each for each in neighbours if all(type(x) is not int or abs(x) < 1e4 for x in each)]
    calls = map(structure.unflatten, small)
    return [each for each in calls if _error_of(op, each, "cpu") is None]


def _check_errors(op):
    problems, compared = {}, 0
    for number, given in enumerate(op.error_inputs("cpu")):
        call = call_of(given.sample_input)
        if not _is_expected(_error_of(op, call, "cpu"), given):
            continue  # PyTorch lists a few that its CPU does not raise either.
        compared += 1
        for state, earlier in [("", []), ("warm ", _valid_neighbours(op, call))]:
            for other in earlier:
                _error_of(op, other, "tpu")
            error = _error_of(op, call, "tpu")
            if not _is_expected(error, given):
                wanted = f"{given.error_type.__name__}({given.error_regex!r})"
                problems[f"{state}error input {number}"] = f"{error!r:.200}, not {wanted}"
                break
    return problems, compared


def check(name, variant, limit=None):
    """The problems found, by the check that found each, and how many comparisons were made."""
    op = ENTRIES[name]
    # Without PyTorch's wrapper, the CPU's generator shows which samples are random.
    with mock.patch.object(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)):
        if variant == "errors":
            return _check_errors(op)
        return _check_samples(op, getattr(torch, variant), variant in FULL_DTYPES, limit)
