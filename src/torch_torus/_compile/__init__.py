"""The backend of `torch.compile`. A graph's ops run as in eager, and are cut as one program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from torch_torus import _C
from torch_torus._compile import lines, purity, rewrite
from torch_torus._compile.sizes import Bounds, ChangingSizes
from torch_torus._tensors import is_on_device


def uses_device(module: GraphModule) -> bool:
    nodes = module.graph.nodes
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in nodes])
    return any(map(is_on_device, values))


def _region(options: Mapping[str, object]) -> _C.Region:
    flags: dict[str, bool | int | str] = {}
    for name, value in options.items():
        if not name.startswith("xla_"):
            raise ValueError(f'The "tpu" backend takes XLA\'s options, xla_*, but got {name!r}')
        if not isinstance(value, bool | int | float | str):
            raise TypeError(f"{name} must be a bool, a number or a string, but got {value!r}")
        flags[name] = str(value) if isinstance(value, float) else value
    # A list of the user's would take the place of the one that right answers depend on.
    passes = "xla_disable_hlo_passes"
    if passes in flags and (ours := _C.passes_that_must_stay_off()):
        flags[passes] = f"{flags[passes]},{ours}"
    return _C.Region(dict(sorted(flags.items())), is_whole=True)


class _Graph:
    """A forward, backward or inference graph of ATen ops."""

    def __init__(self, traced: GraphModule, region: _C.Region, sizes: ChangingSizes) -> None:
        self._module = rewrite.runnable(traced)
        self._region = region
        self._sizes = sizes
        self._tapes = _C.Tapes(is_traced=True) if purity.is_pure(traced) else None
        # AOTAutograd then hands over a list, which is emptied so that the inputs can be freed.
        self._boxed_call = True

    def _record(self, arguments: list[Any]) -> Any:
        try:
            return self._module.forward(*arguments)
        except Exception as error:
            lines.name_line_in(error)
            raise
        finally:
            arguments.clear()

    def __call__(self, arguments: list[Any]) -> Any:
        hints = self._sizes.pad(arguments)
        return self._region.run(
            self._record, arguments, hints, self._sizes.depend_on_data, self._tapes
        )


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    **_: object,
) -> Callable[..., Any]:
    """Every `mode` gives the same program."""
    region = _region(options or {})
    if not uses_device(module):
        return module.forward
    bounds = Bounds(module, examples)

    def compiler(backward: bool) -> Callable[[GraphModule, Sequence[Any]], _Graph]:
        return lambda traced, _: _Graph(traced, region, ChangingSizes(traced, bounds, backward))

    return aot_autograd(
        fw_compiler=compiler(backward=False),
        bw_compiler=compiler(backward=True),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, examples)
