"""Dynamo asks about the device on behalf of the code that it traces, and must get its answers."""

import functools
from types import FunctionType
from typing import Any

import torch

from torch_torus import _C


def _sees_cuda(tx: Any) -> bool:
    return _C.module_sees_cuda(tx.output.current_tx.f_globals.get("__name__", ""))


def _is_ours(device: object) -> bool:
    return isinstance(device, torch.device) and device.type == "tpu"


def answer_as_in_eager(dynamo: Any) -> None:
    variables = dynamo.variables
    constant, tensor = variables.ConstantVariable, variables.TensorVariable
    function = variables.TorchInGraphFunctionVariable
    attribute, text = constant.tp_getattro_impl, constant.tp_str_impl
    is_cuda, method, call = tensor.method_attr_is_cuda, tensor.call_method, function.call_function

    @functools.wraps(attribute)
    def attribute_as_seen(self: Any, tx: Any, name: str) -> Any:
        is_renamed = name == "type" and _is_ours(self.value) and _sees_cuda(tx)
        return constant.create("cuda") if is_renamed else attribute(self, tx, name)

    @functools.wraps(text)
    def text_as_seen(self: Any, tx: Any) -> Any:
        if _is_ours(self.value) and _sees_cuda(tx):
            return constant.create(str(self.value).replace("tpu", "cuda"))
        return text(self, tx)

    @functools.wraps(is_cuda)
    def is_cuda_as_seen(self: Any, tx: Any) -> Any:
        is_renamed = _is_ours(self.device) and _sees_cuda(tx)
        return constant.create(True) if is_renamed else is_cuda(self, tx)

    @functools.wraps(method)
    def method_as_seen(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = method(self, tx, name, args, kwargs)
        if name == "type" and isinstance(result, constant) and _sees_cuda(tx):
            return constant.create(result.value.replace("torch.tpu.", "torch.cuda."))
        return result

    @functools.wraps(call)
    def call_as_seen(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(self.value, FunctionType) and hasattr(self.value, "torus_answer"):
            return constant.create(self.value.torus_answer(_sees_cuda(tx)))
        return call(self, tx, args, kwargs)

    constant.tp_getattro_impl, constant.tp_str_impl = attribute_as_seen, text_as_seen
    tensor.method_attr_is_cuda, tensor.call_method = is_cuda_as_seen, method_as_seen
    function.call_function = call_as_seen
    dynamo.trace_rules.clear_lru_cache()  # It may have looked up the functions of `torch.cuda`.
