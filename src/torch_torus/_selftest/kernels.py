"""Each kernel, against its plain formula on the CPU."""

import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from torch_torus._selftest.compare import Check, NotRunError, against_cpu, require_close
from torch_torus.tpu import embedding, ops


def _stablehlo() -> str:
    x = torch.randn(8, 128)
    array = ops.type_of(x)
    flip = ops.stablehlo_op(f"""func.func @main(%x: {array}) -> {array} {{
      %y = stablehlo.reverse %x, dims = [1] : {array}
      return %y : {array}
    }}""")
    return require_close(flip(x.to("tpu")), x.flip(1), 0)


def _pallas() -> str:
    if importlib.util.find_spec("jax") is None:
        raise NotRunError('JAX is not installed: pip install "torch-torus[pallas]"')
    import jax
    from jax.experimental import pallas as pl

    from torch_torus.tpu.pallas import custom_jax_kernel

    def kernel(a: Any, b: Any, result: Any) -> None:
        result[...] = a[...] * b[...] + 1

    def in_blocks(a: Any, b: Any) -> Any:
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        shape = jax.eval_shape(lambda: a)
        call = pl.pallas_call(kernel, shape, grid=(4,), in_specs=[block] * 2, out_specs=block)
        return call(a, b)

    a, b = torch.randn(2, 32, 128)
    return require_close(custom_jax_kernel(in_blocks)(a.to("tpu"), b.to("tpu")), a * b + 1, 1e-5)


def _long_attention() -> str:
    def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=True)

    return against_cpu(causal, list(torch.randn(3, 1, 1, 2304, 32)))


def _windowed_attention() -> str:
    distances = torch.arange(1024)[:, None] - torch.arange(1024)
    near = (distances >= 0) & (distances <= 100)
    return against_cpu(
        lambda q, k, v: ops.splash_sdpa(q, k, v, local_window_size=100),
        list(torch.randn(3, 1, 1, 1024, 32)),
        on_cpu=lambda q, k, v: scaled_dot_product_attention(q, k, v, near),
    )


def _grouped_matmul() -> str:
    def plain(rows: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
        groups = rows.split(sizes.tolist())  # type: ignore[no-untyped-call]
        return torch.cat(list(map(torch.matmul, groups, matrices)))

    inputs = [torch.randn(256, 64), torch.randn(4, 64, 32), torch.tensor([100, 0, 150, 6])]
    return against_cpu(ops.ragged_dot, inputs, on_cpu=plain)


def _embedding_table() -> str:
    table = embedding.ShardedEmbeddingBag(1000, 16, embedding.SGD(lr=0.5), mode="sum")
    weight = table.state_dict()["weight"].cpu().requires_grad_()
    ids = torch.randint(1000, (32, 4))
    pooled, expected = table(ids.to("tpu")), embedding_bag(ids, weight, mode="sum")
    pooled.square().sum().backward()
    (gradient,) = torch.autograd.grad(expected.square().sum(), weight)
    updated = (weight - 0.5 * gradient).detach()
    return require_close([pooled, table.state_dict()["weight"]], [expected.detach(), updated], 1e-4)


CHECKS: dict[str, Check] = {
    "stablehlo": _stablehlo,
    "pallas": _pallas,
    "long-attention": _long_attention,
    "windowed-attention": _windowed_attention,
    "grouped-matmul": _grouped_matmul,
    "embedding-table": _embedding_table,
}
