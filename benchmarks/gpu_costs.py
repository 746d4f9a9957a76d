"""The arithmetic and the memory traffic of a program that XLA's CUDA plugin has optimized."""

import math
import re

import jax
from google.protobuf import empty_pb2, unknown_fields
from jaxlib import _hlo, _jax

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = \(?[a-z]+(\d+)\[([\d,]*)\]", re.MULTILINE)
_CONVOLUTION = re.compile(
    r"%([\w.-]+) = .* custom-call\((.*?)\), .*dim_labels=\w+->(\w+), .*__cudnn\$conv(\w+)"
)
# Where the kernel and the forward convolution's output are, among the result and the operands.
_PLACES = {"BackwardInput": (2, 1), "BackwardFilter": (0, 2)}


def _convolutions(text: str) -> tuple[float, float]:
    """XLA's analysis counts nothing for a call to a library."""
    arrays = {
        name: (int(bits) / 8, [int(size) for size in sizes.split(",") if size])
        for name, bits, sizes in _INSTRUCTION.findall(text)
    }
    calls = _CONVOLUTION.findall(text)
    if len(calls) != text.count(" custom-call("):
        raise RuntimeError("a program calls a library whose cost is not known")
    flops = traffic = 0.0
    for name, operands, labels, kind in calls:
        tensors = [arrays[each] for each in (name, *re.findall(r"%([\w.-]+)", operands))]
        kernel, output = (tensors[place][1] for place in _PLACES.get(kind, (2, 0)))
        flops += 2 * math.prod(output) * math.prod(kernel) / output[labels.index("f")]
        traffic += sum(size * math.prod(sizes) for size, sizes in tensors)
    return flops, traffic


def of(optimized: bytes) -> tuple[float, float]:
    """FLOPs and bytes accessed. `optimized` is a module followed by its configuration."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(optimized))
    module = _hlo.HloModule.from_serialized_hlo_module_proto(fields[0].data)
    counted = _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)
    flops, traffic = _convolutions(module.to_string())
    return counted.get("flops", 0) + flops, counted["bytes accessed"] + traffic
