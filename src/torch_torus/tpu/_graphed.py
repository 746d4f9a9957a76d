"""`torch.tpu.graphed`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from torch_torus import _C


def graphed(
    function: Callable[..., Sequence[Tensor]], state: Iterable[Tensor] = (), *, whole: bool = False
) -> Callable[..., list[Tensor]]:
    """Repeats the ops of `function` without running its Python, as a CUDA graph does.

    It takes tensors, and returns a list of them. The second call with the same shapes under
    `no_grad` is recorded, so the ops must depend on nothing but those shapes. Its Python keeps
    running unless `state` has every other tensor that it uses, such as weights and caches.

    Layers share programs as in eager. With `whole`, a call is one program.
    """
    region, tapes = _C.Region({}, is_whole=whole), _C.Tapes(is_traced=False)
    # A tape takes no subclasses, and knows a tensor by its storage.
    aliases = [each.detach().as_subclass(Tensor) for each in state]

    def record(arguments: list[Any]) -> list[Tensor]:
        results = function(*arguments[len(aliases) :])
        if not isinstance(results, list | tuple):
            raise TypeError(f"A graphed function returns a list of tensors, not {type(results)}.")
        return list(results)

    def call(*arguments: Tensor) -> list[Tensor]:
        results: list[Tensor] = region.run(record, [*aliases, *arguments], [], False, tapes)
        return results

    return call
