"""Which writes to shared memory each op of PyTorch's database refuses, against the CPU.

`python -m conformance.overlap [REGEX]` prints what differs.
"""

import contextlib
import re
import sys
import warnings

import torch

from conformance import operators
from conformance.compare import Mover

REFUSAL = re.compile("single memory location|must not overlap")
SAMPLES = 2


def _operands(args):
    """The paths of the tensors among `args`."""
    for i, argument in enumerate(args):
        if torch.is_tensor(argument):
            yield (i,)
        elif isinstance(argument, list | tuple):
            yield from ((i, j) for j, each in enumerate(argument[:2]) if torch.is_tensor(each))


def _at(args, path):
    return args[path[0]] if len(path) == 1 else args[path[0]][path[1]]


def _with(args, path, tensor):
    inner = tensor if len(path) == 1 else _with(args[path[0]], path[1:], tensor)
    return [*args[: path[0]], inner, *args[path[0] + 1 :]]


def _sharing(written, read, shift):
    """Tensors like these two in one storage, with the contents of `read`."""
    storage = written.new_zeros(max(written.numel(), read.numel()) + shift)
    operand = storage[: read.numel()].view(read.shape).copy_(read)
    return storage[shift : shift + written.numel()].view(written.shape), operand


def _expanded(tensor):
    return tensor.flatten()[0].clone().expand(tensor.shape)


def _arrangements(args, written, skipped=None):
    """For each name, a tensor like `written` and the arguments that go with it."""
    if written.numel() < 2:
        return
    if skipped:  # An expanded `out` is always refused. Several of the CPU's kernels overrun it.
        yield "expanded", _expanded(written), args
    for path in _operands(args):
        read = _at(args, path)
        if path == skipped or read.dtype != written.dtype or read.numel() < 2:
            continue
        for name, shift in [("shifted from", 1), ("the same as", 0)]:
            if shift or read.shape == written.shape:
                target, operand = _sharing(written, read, shift)
                yield f"{name} {path[0]}", target, _with(args, path, operand)


def _verdict(function, *args, **kwargs):
    """Whether the call is refused for overlap, or None if it fails otherwise."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return True if REFUSAL.search(str(error)) else None
    return False


def _verdicts(op, call, result, device):
    args, kwargs = Mover(device)(call)
    found = {}
    if op.inplace_variant and torch.is_tensor(args[0]):
        for name, target, given in _arrangements(args, args[0], skipped=(0,)):
            found[f"self {name}"] = _verdict(op.inplace_variant, target, *given[1:], **kwargs)
    if op.supports_out and not isinstance(result, bool):
        outs = [result] if torch.is_tensor(result) else list(result)
        for i, like in enumerate(outs):
            for name, target, given in _arrangements(args, like.to(device)):
                out = _with([each.to(device, copy=True) for each in outs], (i,), target)
                out = target if torch.is_tensor(result) else tuple(out)
                found[f"out {i} {name}"] = _verdict(op, *given, **kwargs, out=out)
    return found


def check(name):
    """What differs for each arrangement, and how many the CPU refused."""
    op, problems, refused = operators.ENTRIES[name], {}, 0
    supported = op.supported_dtypes("cpu")
    for dtype in [torch.float32, torch.int64] if name in WITH_INDICES else [torch.float32]:
        dtype = dtype if dtype in supported else torch.int64
        if dtype not in supported:
            continue
        samples = [sample for _, sample in operators.samples(op, dtype, False, None)]
        roomy = [x for x in samples if not torch.is_tensor(x.input) or 1 < x.input.numel() < 2000]
        for sample in [x for x in roomy if not x.broadcasts_input][:SAMPLES]:
            call = operators.call_of(sample)
            result = op(*Mover("cpu")(call)[0], **call[1])
            expected, actual = (_verdicts(op, call, result, device) for device in ("cpu", "tpu"))
            with contextlib.suppress(Exception):
                torch.tpu.synchronize()  # Overwritten indices may be out of range.
            refused += sum(map(bool, expected.values()))
            for key, verdict in expected.items():
                # The CPU lets a few ops write to an expanded tensor, in an order of its own.
                if key == "self expanded" and actual[key] and not verdict:
                    continue
                if verdict is not None and bool(actual[key]) != verdict:
                    problems[key] = "accepted" if verdict else "refused"
    return problems, refused


NAMES = [
    name
    for name, op in operators.ENTRIES.items()
    if (op.supports_out or op.inplace_variant) and not name.startswith(("sparse", "histogramdd"))
]
# In int64, an index can share memory with the data.
WITH_INDICES = [name for name in NAMES if re.search("index|scatter|gather|take|put", name)]


def main(pattern=""):
    warnings.simplefilter("ignore")
    failed = False
    for name in filter(re.compile(pattern).search, NAMES):
        problems, _ = check(name)
        if problems:
            failed = True
            print(name, problems, flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
