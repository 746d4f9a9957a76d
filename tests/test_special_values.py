"""NaN, infinities, signed zeros, extremes and exact quotients, which random samples never hit."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

INF, NAN = float("inf"), float("nan")
MAGNITUDES = [
    0.0,
    1e-7,
    1e-4,
    0.5,
    1.0,
    1.5,
    2.0,
    2.5,
    3.0,
    7.0,
    30.0,
    88.0,
    100.0,
    1e10,
    1e30,
    INF,
]
FLOATS = torch.tensor([NAN, *MAGNITUDES, *(-m for m in MAGNITUDES)])
INTEGERS = torch.tensor(
    [-(2**62), -129, -7, -2, -1, 1, 2, 3, 7, 64, 255, 2**31, 2**53 + 1, 2**63 - 1]
)
ROWS = torch.tensor([[1, NAN, 3, NAN], [-INF] * 4, [INF, 1, INF, 0], [2, 2, -INF, 1]])


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = named(
    torch,
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac "
    "isfinite isinf isnan log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round "
    "rsqrt sigmoid sign signbit sin sinh sqrt square tan tanh trunc",
) | named(F, "elu hardsigmoid hardswish hardtanh leaky_relu silu softplus")
UNARY |= named(torch, "angle digamma frexp i0 isneginf isposinf lgamma logit sgn sinc")
UNARY |= named(F, "hardshrink logsigmoid mish softshrink")
UNARY |= named(
    torch.special,
    "entr erfcx i0e i1 i1e log_ndtr modified_bessel_k0 ndtri scaled_modified_bessel_k1",
)
NARROW_SPECIALS = {"entr", "i0e", "i1", "i1e"}
BINARY = named(
    torch,
    "copysign fmax fmin heaviside hypot igamma igammac logaddexp2 nextafter "
    "add atan2 div eq floor_divide fmod ge logaddexp logical_and lt maximum minimum mul pow "
    "remainder sub xlogy",
) | {"trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc")}
INTEGER_BINARY = named(
    torch,
    "add bitwise_and bitwise_left_shift bitwise_right_shift floor_divide fmod lt maximum mul "
    "remainder gcd",
)
ALONG_ROWS = named(
    torch,
    "amax amin argmax argmin cummax cummin cumsum log_softmax logcumsumexp logsumexp max mean "
    "median min nanmedian nansum softmax sum var",
)


@pytest.mark.parametrize("op", UNARY.values(), ids=UNARY)
def test_unary(op):
    only_wide = op.__name__.startswith("special_") and op.__name__[8:] not in NARROW_SPECIALS
    dtypes = [torch.float32] if only_wide else [torch.float32, torch.bfloat16]
    assert_matches_cpu(lambda device: [op(FLOATS.to(device, dtype)) for dtype in dtypes])


@pytest.mark.parametrize("op", BINARY.values(), ids=BINARY)
def test_binary(op):
    assert_matches_cpu(lambda device: op(FLOATS.to(device)[:, None], FLOATS.to(device)))


@pytest.mark.parametrize("op", INTEGER_BINARY.values(), ids=INTEGER_BINARY)
def test_integer_binary(op):
    assert_matches_cpu(lambda device: op(INTEGERS.to(device)[:, None], INTEGERS.to(device)))


@pytest.mark.parametrize("op", ALONG_ROWS.values(), ids=ALONG_ROWS)
def test_reduction(op):
    assert_matches_cpu(lambda device: op(ROWS.to(device), 1))


IMAGE_OPS = {
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 3, return_indices=True),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 3),
    "max_pool": lambda x: F.max_pool2d(x, 2, 1, return_indices=True),
    "nearest": lambda x: F.interpolate(x, (7, 3)),
    "bilinear": lambda x: F.interpolate(x, (7, 3), mode="bilinear"),
    "reflection": lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
    "unfold": lambda x: F.unfold(x, 2, padding=1),
    "grid": lambda x: F.grid_sample(
        x.nan_to_num(1, 2, 3), x.view(1, 2, 4, 2), "nearest", "border", True
    ),
    "scatter_reduce": lambda x: x.scatter_reduce(3, (x > 1).long(), x, "amax", include_self=False),
    "searchsorted": lambda x: torch.searchsorted(x.sort().values, x),
    "unique": lambda x: x.unique(return_counts=True),
    "isin": lambda x: torch.isin(x, x[..., ::2].repeat(20, 1, 1, 1)),
}


@pytest.mark.parametrize("op", IMAGE_OPS.values(), ids=IMAGE_OPS)
def test_ops_that_choose_or_mix_elements(op):
    assert_matches_cpu(lambda device: op(ROWS.view(1, 1, 4, 4).to(device)))


@pytest.mark.parametrize("a", [30, 5e3, 9e4, 2e5, 1e9])
def test_the_incomplete_gamma_function_near_a_large_shape(a):
    x = a + a**0.5 * torch.tensor([-4, -1, 0, 0.3, 2, 5])
    for op in torch.igamma, torch.igammac:
        exact = op(torch.tensor(a).double(), x.double()).float()
        torch.testing.assert_close(op(torch.tensor(a).to("tpu"), x.to("tpu")).cpu(), exact)


def test_sorting_puts_nan_last_and_keeps_ties_in_order():
    assert_matches_cpu(
        lambda device: [FLOATS.to(device).sort(descending=d, stable=True) for d in (False, True)]
    )


def test_zeros_keep_their_sign():
    ops = [
        torch.neg,
        torch.trunc,
        torch.round,
        torch.ceil,
        torch.sqrt,
        torch.tanh,
        torch.abs,
        lambda x: x // 3,
    ]
    x = torch.tensor([0.0, -0.0, 0.25])
    assert_matches_cpu(lambda device: [op(x.to(device)).signbit() for op in ops])


def test_exact_quotients_are_exact():
    def program(device):
        x = torch.arange(1.0, 200).to(device)
        products = x[:, None] * x
        return (
            products / x,
            (x * 41 / 41).long(),
            torch.div(x * 41, 41, rounding_mode="trunc"),
            products / products.amax(1, keepdim=True),
            [(x / 77).round(decimals=1), (x * 25).round(decimals=-2)],
            [torch.histc(x, bins, 0, bins) for bins in (41, 47, 55, 61, 82)],
        )

    assert_matches_cpu(program, rtol=0, atol=0)


def test_a_narrow_quotient_is_rounded_before_it_is_truncated():
    a, b = torch.tensor([[7.96875, 6.0], [0.53125, 0.400390625]]).bfloat16()
    assert_matches_cpu(lambda d: torch.div(a.to(d), b.to(d), rounding_mode="trunc"), rtol=0, atol=0)


def test_dividing_integers_by_zero_is_an_error():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (INTEGERS.to("tpu") // (INTEGERS.to("tpu") + 1)).cpu()


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.complex64]
)
def test_casts(dtype):
    numbers = torch.tensor([0.0, -0.0, 0.4, -1.7, 200.5, 300.0, -300.0])
    assert_matches_cpu(
        lambda d: (numbers.to(d).to(dtype), INTEGERS.to(d).to(dtype)), rtol=0, atol=0
    )


def test_narrow_floats_accumulate_in_float32():
    x = torch.ones(4096, dtype=torch.bfloat16, device="tpu")
    assert x.sum().item() == x.cumsum(0)[-1].item() == (x @ x).item() == 4096


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_a_bound_that_no_integer_reaches_clamps_nothing(dtype):
    x = torch.tensor([0, 5, 100], dtype=dtype, device="tpu")
    assert x.clamp(-(2**40), 2**40).tolist() == x.clamp(-1, 2**63 - 1).tolist() == [0, 5, 100]
    with pytest.raises(RuntimeError, match="outside the representable range"):
        x.clamp(min=2**40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_are_exact_at_whole_powers(dtype):
    twos, tens = (126, 37) if dtype == torch.float32 else (1022, 307)
    for op, base, most in [(torch.log2, 2, twos), (torch.log10, 10, tens)]:
        exponents = list(range(-most, most + 2))
        powers = [float(f"1e{k}") if base == 10 else 2.0**k for k in exponents]
        assert op(torch.tensor(powers, dtype=dtype, device="tpu")).tolist() == exponents


@pytest.mark.parametrize("op", [torch.log2, torch.log10])
def test_logarithms_count_the_digits_of_integers(op):
    near = [base**k + step for base in (2, 10) for k in range(1, 25) for step in (-1, 0, 1)]
    x = torch.tensor([number for number in near if number < 2**24])
    assert_matches_cpu(lambda d: [op(x.to(d)).floor(), op(x.to(d)).ceil()], rtol=0, atol=0)
    x = torch.randn(10000).mul(20).exp()
    assert_matches_cpu(lambda d: op(x.to(d)), rtol=3e-7, atol=0)


def test_complex_powers_keep_their_digits_and_the_cpus_limits():
    base = torch.linspace(2, 9, 200).cfloat()
    exponent = torch.full_like(base, 20)
    exact = base.cdouble() ** exponent.cdouble()
    torch.testing.assert_close((base.tpu() ** exponent.tpu()).cpu(), exact.cfloat())

    base = torch.tensor([0, 0, 1, 1, 1e30, 1e-30]).cfloat()
    exponent = torch.tensor([2, 0.5, INF, NAN, 3, 3]).cfloat()
    result = (base.tpu() ** exponent.tpu()).cpu()
    torch.testing.assert_close(result.real, (base**exponent).real, equal_nan=True)


def test_whole_powers_are_exact():
    k = torch.arange(-126.0, 128)
    assert_matches_cpu(
        lambda d: [k.to(d).exp2(), 2 ** k.to(d), 10 ** k[126:137].to(d)], rtol=0, atol=0
    )


AVERAGES = {
    "mean": lambda x: x.mean(),
    "nanmean": lambda x: x.nanmean(),
    "var": lambda x: torch.cat([x, -x]).var(correction=0),
    "avg_pool": lambda x: F.avg_pool1d(x[None], len(x)),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x[None, None].expand(1, 2, -1), (2, 1)),
    "mse_loss": lambda x: F.mse_loss(x, x * 0),
    "l1_loss": lambda x: F.l1_loss(x, x * 0),
    "nll_loss": lambda x: F.nll_loss(-x[:, None], (x * 0).long()),
    "embedding_bag": lambda x: F.embedding_bag((x * 0).long()[None], x[:, None], mode="mean"),
    "scatter_reduce": lambda x: x[:1].scatter_reduce(0, (x[1:] * 0).long(), x, "mean"),
    "layer_norm": lambda x: F.layer_norm(x, x.shape) + 1,
}


@pytest.mark.parametrize("op", AVERAGES.values(), ids=AVERAGES)
def test_the_average_of_ones_is_one(op, mode):
    for count in 41, 47:  # The reciprocal of each, times itself, is not one.
        for ones in torch.ones(count, device="tpu"), torch.ones(count).to("tpu"):
            assert op(ones).eq(1).all()


MASKINGS = {
    "mul": lambda x, mask: x * mask,
    "mul by the mask first": lambda x, mask: mask * x,
    "mul_": lambda x, mask: x.clone().mul_(mask),
    "converted": lambda x, mask: x * mask.to(x.dtype),
    "compared": lambda x, mask: x * (mask.int() > 0),
    "broadcast": lambda x, mask: x[:, None] * mask,
    "addcmul": lambda x, mask: torch.ones_like(x).addcmul(x, mask.to(x.dtype)),
    "sum": lambda x, mask: (x * mask).sum(),
    "dropout's gradient": lambda x, mask: torch.ops.aten.native_dropout_backward(x, mask, 2.0),
    "zeros": lambda x, mask: x * torch.zeros_like(mask),
    "False": lambda x, mask: x * False,
}


@pytest.mark.parametrize("op", MASKINGS.values(), ids=MASKINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_false_mask_does_not_hide_nan_or_infinity(op, dtype, mode):
    x, mask = torch.tensor([NAN, INF, -INF, 2], dtype=dtype), torch.arange(4) == 3
    assert_matches_cpu(lambda device: op(x.to(device), mask.to(device)))
