"""StableHLO functions that the engine knows, and the op that calls them."""

import contextvars
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_torus import _C

TOKENS = re.compile(
    r'//[^\n]*|sym_name = "(?P<declared>[^"]*)"|"(?:\\.|[^"\\])*"'
    r'|@"(?P<quoted>[^"]*)"|@(?P<plain>[\w$.]+)'
)
"""MLIR's comments, strings and symbols."""


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Spec":
        # Under torch.compile, `int` makes a graph for each size.
        return Spec(tensor.dtype, tuple(map(int, tensor.shape)))

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


class Program:
    """`functions` are private, and `main` among them is the kernel."""

    def __init__(
        self,
        functions: str,
        names: set[str],
        parameters: Sequence[Spec],
        results: Sequence[Spec],
        donated: Sequence[int] = (),
        transpose: Callable[[tuple[bool, ...]], "Program"] | None = None,
    ) -> None:
        if not parameters or not results:
            raise ValueError("A kernel needs at least one tensor, and at least one result.")
        self.parameters, self.results, self.transpose = parameters, results, transpose
        identity = repr((functions, donated, transpose is None)).encode()
        self.name = f"kernel_{hashlib.sha256(identity).hexdigest()[:32]}"
        _C.define_kernel(
            self.name, self._renamed(functions, names), parameters, results, self._donors(donated)
        )
        _programs[self.name] = self

    def _renamed(self, functions: str, names: set[str]) -> str:
        """Other kernels in the same program have functions of the same names."""
        own = {name: f"{self.name}_{number}" for number, name in enumerate(sorted(names))}
        own["main"] = self.name

        def rename(token: re.Match[str]) -> str:
            name = token["declared"] or token["quoted"] or token["plain"]
            if name not in own:
                return token[0]
            return f'sym_name = "{own[name]}"' if token["declared"] else f"@{own[name]}"

        return TOKENS.sub(rename, functions)

    def _donors(self, donated: Sequence[int]) -> list[int]:
        donors = [-1] * len(self.results)
        for position in donated:
            wanted = self.parameters[position]
            free = [at for at, spec in enumerate(self.results) if spec == wanted and donors[at] < 0]
            if not free:
                raise ValueError(
                    f"A donated tensor needs a result of its own type, but none is left for "
                    f"{wanted.dtype}{list(wanted.shape)}."
                )
            donors[free[0]] = position
        return donors

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for position, tensor in enumerate(tensors):
            if tensor.device.type != "tpu":
                raise ValueError(
                    f'A kernel takes tensors on "tpu", but number {position} is on {tensor.device}.'
                )
        token = _being_called.set(self)
        try:
            results: list[torch.Tensor] = torch.ops.torus.kernel(list(tensors), self.name)
        finally:
            _being_called.reset(token)
        return results

    def gradients(
        self, tensors: Sequence[torch.Tensor], grads: Sequence[Any], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        if self.transpose is None:
            raise NotImplementedError(
                "A kernel from StableHLO text has no gradient. Call it in a "
                "torch.autograd.Function, whose backward may be another such kernel."
            )
        given = [
            tensors[0].new_zeros(spec.shape, dtype=spec.dtype) if grad is None else grad.conj()
            for grad, spec in zip(grads, self.results, strict=True)
            if spec.is_inexact
        ]
        # PyTorch's complex gradients are the conjugates of JAX's.
        found = iter(self.transpose(tuple(wanted))([*tensors, *given]))
        return [next(found).conj() if each else None for each in wanted]


_programs: dict[str, Program] = {}
_being_called = contextvars.ContextVar[Program]("_being_called")
"""Kernels of one text have one name, and may still differ in their gradients."""


@torch.library.register_fake("torus::kernel")  # type: ignore[untyped-decorator]
def _results_like(tensors: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    return [tensors[0].new_empty(shape, dtype=dtype) for dtype, shape in _programs[name].results]


def _save(ctx: Any, inputs: tuple[list[torch.Tensor], str], output: object) -> None:
    tensors, name = inputs
    ctx.program = _being_called.get(_programs[name])
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: list[Any]) -> tuple[list[torch.Tensor | None], None]:
    return ctx.program.gradients(ctx.saved_tensors, grads, ctx.wanted), None


torch.library.register_autograd("torus::kernel", _backward, setup_context=_save)
