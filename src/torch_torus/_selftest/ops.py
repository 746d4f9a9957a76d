"""A sample of ops with their gradients. It leans towards what a TPU is said to get wrong."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg
from torch.nn import functional as F

from torch_torus._selftest.compare import Check, against_cpu, require_close

_SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5, 3e38, 1e-30, 7.0]


def _image(x: Tensor) -> Tensor:
    return x.view(2, 4, 32, 32)


def _heads(x: Tensor) -> Tensor:
    return x.view(1, 2, 64, 64)


def _square(x: Tensor) -> Tensor:
    return x[:16, :16] + 8 * torch.eye(16, device=x.device)


def _written(x: Tensor) -> Tensor:
    y = x.clone()
    y[3:40:2, 5] = 1
    y[1:] += x[:-1]
    y.t()[7].mul_(2)
    return y


# Each takes floats and integers below 64, both of 64 x 128.
_OPS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "arithmetic": lambda x, _: ((x * 3 - 1) / (x.abs() + 2), x.clamp(-1, 1), x.floor(), x % 0.7),
    "functions": lambda x, _: (
        x.exp(),
        x.abs().log1p(),
        x.sin(),
        x.tanh(),
        x.erf(),
        x.abs() ** 1.5,
    ),
    "special-functions": lambda x, _: ((x.abs() + 1).lgamma(), x.tanh().mul(0.9).erfinv()),
    "activations": lambda x, _: (F.gelu(x), F.silu(x), F.relu(x), F.softplus(x), x.sigmoid()),
    "reductions": lambda x, _: (x.sum(0), x.var(1), x.amax(), x.argmin(1), x.logsumexp(1)),
    "softmax-and-loss": lambda x, i: (x.softmax(1), F.cross_entropy(x, i[:, 0])),
    "layer-norm": lambda x, _: (F.layer_norm(x, [128], x[0], x[1]), F.rms_norm(x, [128])),
    "batch-norm": lambda x, _: F.batch_norm(_image(x), None, None, training=True),
    "matmul": lambda x, _: (x @ x.T, _heads(x) @ _heads(x)),
    "integer-matmul": lambda _, i: ((i << 20) @ i.T, i.int() @ i.int().T),
    "convolution": lambda x, _: F.conv2d(_image(x), x[:8, :36].reshape(8, 4, 3, 3), stride=2),
    "transposed-convolution": lambda x, _: F.conv_transpose2d(
        _image(x), x[:4, :18].reshape(4, 2, 3, 3), stride=2, groups=2
    ),
    "pooling": lambda x, _: (F.max_pool2d(_image(x), 3, 2, 1), F.avg_pool2d(_image(x), 2)),
    "dilated-pooling": lambda x, _: F.max_pool2d(_image(x), 3, 1, dilation=2, return_indices=True),
    "interpolation": lambda x, _: F.interpolate(_image(x), scale_factor=1.5, mode="bilinear"),
    "attention": lambda x, _: F.scaled_dot_product_attention(
        _heads(x), _heads(x).flip(2), _heads(x).cos(), is_causal=True
    ),
    "embedding": lambda x, i: (F.embedding(i, x), F.embedding_bag(i, x)),
    "gather": lambda x, i: (
        x.gather(1, i),
        x.gather(1, i[:, :2]),
        x.gather(0, i[:, :1].expand_as(x)),
    ),
    "scatter": lambda x, i: (x.scatter_add(1, i, x), x.scatter(1, i[:, :1], 2.0)),
    "indexing": lambda x, i: (x[i[0]], x.index_add(0, i[:, 0], x), x[i[0], i[1]]),
    "masks": lambda x, i: (x[i > 50], x.masked_scatter(i[:, :1] > 30, x), (i == 3).nonzero()),
    "views-and-writes": lambda x, _: (_written(x), x.unfold(0, 5, 2) * 2),
    "movement": lambda x, _: (torch.cat([x, x.flip(0)]), F.pad(x, (1, 2)), x.roll(3, 1), x.tril()),
    "cumsum": lambda x, _: (x.flatten().cumsum(0), x.cummax(1)),
    "integer-cumsum": lambda _, i: ((i << 33).flatten().cumsum(0), (i > 9).cumsum(1)),
    "sort": lambda x, i: (x.sort(1), i.sort(dim=1, stable=True), torch.unique(i)),
    "topk": lambda x, _: (x.topk(5), x.topk(20, 0, largest=False)),
    "integers": lambda _, i: ((i << 40) // 7, (i - 30) % 5, i.to(torch.uint8) * 9, i ^ 5),
    "casts": lambda x, _: [
        x.detach().to(dtype).float()
        for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.bool)
    ],
    "fft": lambda x, _: torch.fft.irfft(torch.fft.rfft(x) * 1j),
    "solve": lambda x, _: (linalg.solve(_square(x), x[:16]), linalg.slogdet(_square(x))),
    "cholesky-and-qr": lambda x, _: (
        linalg.cholesky(_square(x) @ _square(x).T),
        linalg.qr(_square(x)).R.abs(),
    ),
    "eigenvalues": lambda x, _: (linalg.eigvalsh(x[:16] @ x[:16].T), linalg.svdvals(x[:16, :8])),
    "float64": lambda x, _: (x.double().exp().cumsum(1), x.double() @ x.double().T),
    "float64-bits": lambda _, i: i.double().view(torch.int64) >> 40,
    "complex128": lambda x, _: (x.double() * 1j).exp().real,
}


def _inputs() -> list[Tensor]:
    return [torch.randn(64, 128), torch.randint(64, (64, 128))]


def _in_bfloat16() -> str:
    def block(x: Tensor, _: Tensor) -> Tensor:
        return F.gelu(F.layer_norm(x, [128]) @ x.T).softmax(1)

    x, indices = _inputs()
    return against_cpu(block, [x.bfloat16() / 8, indices], tolerance=6e-2)


def _nan_and_infinity() -> str:
    def results(x: Tensor) -> Any:
        values = x.max(), x.argmax(), x.sort().values, x.topk(4).values, x.topk(9, largest=False)[0]
        return values, x.isnan(), x.relu().isinf(), (x * 0).isnan(), x.signbit()

    x = torch.tensor(_SPECIAL)
    return require_close(results(x.to("tpu")), results(x), 0)


def _ties() -> str:
    x = torch.randint(4, (8, 300)).float()
    stable = x.sort(dim=1, descending=True, stable=True).indices[:, :20]
    return require_close(x.to("tpu").topk(20).indices, stable, 0)


def _random_numbers() -> str:
    torch.manual_seed(1)
    first = torch.randn(1 << 20, device="tpu")
    torch.manual_seed(1)
    require_close(first, torch.randn(1 << 20, device="tpu").cpu(), 0)
    return require_close(torch.stack([first.mean(), first.std()]), torch.tensor([0.0, 1.0]), 1e-2)


def _index_error() -> str:
    x = torch.arange(4.0, device="tpu")
    try:
        x[torch.tensor([9], device="tpu")].item()
    except IndexError:
        return require_close(x + 1, torch.arange(1.0, 5), 0)
    raise AssertionError("An index out of range raised nothing.")


def _out_of_memory() -> str:
    x = torch.ones(1 << 20, device="tpu")
    try:
        (x[:, None] * x).cumsum(0)[-1, :4].cpu()
    except torch.OutOfMemoryError:
        return require_close(x[:4] + 1, torch.full([4], 2.0), 0)
    raise AssertionError("Four terabytes raised nothing.")


def _check_of(function: Callable[[Tensor, Tensor], Any]) -> Check:
    return lambda: against_cpu(function, _inputs())


CHECKS: dict[str, Check] = {name: _check_of(function) for name, function in _OPS.items()} | {
    "bfloat16": _in_bfloat16,
    "nan-and-infinity": _nan_and_infinity,
    "ties": _ties,
    "random-numbers": _random_numbers,
    "index-error": _index_error,
    "out-of-memory": _out_of_memory,
}
