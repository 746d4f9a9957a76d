"""Applies the table of CUDA's names."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_torus import _C, _imports, tpu
from torch_torus.compat._cuda import devices, dynamo, hooks, notices, table, tensors

_REPEATING_NAMES = ("memory", "random", "streams", "graphs")
"""The modules under `torch.cuda` from which it has its names."""


def _set_in_cuda(name: str, value: object) -> None:
    setattr(torch.cuda, name, value)
    for module in (sys.modules[f"torch.cuda.{each}"] for each in _REPEATING_NAMES):
        if name in vars(module):
            setattr(module, name, value)


def _replace(place: str, make: Callable[[Any], Any]) -> None:
    """`place` is "module:attribute", and `make` gets what is there, once that is imported."""
    module_name, path = place.split(":")
    *owners, name = path.split(".")

    def replace(module: ModuleType) -> None:
        owner = functools.reduce(getattr, owners, module)
        if not hasattr(owner, name) and not module_name.startswith("torch"):
            return  # That version of the library has no such path.
        value = make(getattr(owner, name))
        if owner is torch.cuda:
            _set_in_cuda(name, value)
        else:
            setattr(owner, name, value)

    _imports.after(module_name, replace)


def _question(for_scripts: Callable[[], object], truth: object, original: Any) -> Any:
    @functools.wraps(original)
    def asked() -> object:
        return answer(_C.module_sees_cuda(sys._getframe(1).f_globals.get("__name__", "")))

    def answer(sees_cuda: bool) -> object:
        return for_scripts() if sees_cuda else truth

    asked.torus_answer = answer  # type: ignore[attr-defined]
    return asked


def _with_our_device_type(original: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(original).parameters)
    name = "device_type" if "device_type" in names else "device"
    position = names.index(name)

    @functools.wraps(original)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        if position < len(args) and args[position] == "cuda":
            args = *args[:position], "tpu", *args[position + 1 :]
        if kwargs.get(name) == "cuda":
            kwargs[name] = "tpu"
        return original(*args, **kwargs)

    return renamed


def _harmless(name: str, result: Callable[..., object] | None, original: Any) -> Any:
    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> object:
        notices.note(f"{name} did nothing")
        return result(*args, **kwargs) if result else None

    return noted


def _refused(what: str, remedy: str, original: Any) -> Any:
    def refuse(*_: object, **__: object) -> None:
        raise notices.refusal(what, remedy)

    if isinstance(original, type):  # Annotations and `isinstance` still need a class.
        return type(original.__name__, (original,), {"__new__": refuse})
    return functools.wraps(original)(refuse)


def _note_setting(name: str) -> None:
    setting = vars(type(torch.backends.cudnn))[name]
    assign = setting.setter

    def noted(value: object) -> None:
        if value != setting.getter():
            notices.note(f"torch.backends.cudnn.{name} did nothing")
        assign(value)

    setting.setter = noted


def _hide(package: str) -> None:
    """A module of the user's own may have the same name."""
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec is not None and "-packages/" in (spec.origin or ""):
        sys.modules[package] = None  # type: ignore[assignment]


def _apply_table() -> None:
    for name in set(tpu.__all__) & set(vars(torch.cuda)):
        if not isinstance(getattr(tpu, name), ModuleType):
            _set_in_cuda(name, getattr(tpu, name))
    for place, value in table.REPLACED.items():
        _replace(place, functools.partial(lambda new, _: new, value))
    for place, answers in table.IS_THERE_A_GPU.items():
        _replace(place, functools.partial(_question, *answers))
    for place in table.TAKES_A_DEVICE_TYPE:
        _replace(place, _with_our_device_type)
    for place, result in table.HARMLESS.items():
        _replace(place, functools.partial(_harmless, place.replace(":", "."), result))
    for name in table.HARMLESS_CUDNN_SETTINGS:
        _note_setting(name)
    for place, remedy in table.REFUSED.items():
        _replace(place, functools.partial(_refused, place.replace(":", "."), remedy))
    for place, words in table.REFUSED_DEEPER.items():
        _replace(place, functools.partial(_refused, *words))
    for package in table.ABSENT:
        _hide(package)


@functools.cache
def install() -> None:
    """It may run inside `import torch`, and so imports no library and opens nothing."""
    _C.answer_to_cuda(table.TOLD_THE_TRUTH)
    _apply_table()
    for part in devices, hooks, tensors:
        part.install()
    notices.install(table.ABSENT)
    _imports.after("torch._dynamo", dynamo.answer_as_in_eager)
