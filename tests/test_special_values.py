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


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = named(
    torch,
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac "
    "isfinite isinf isnan log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round "
    "rsqrt sigmoid sign signbit sin sinh sqrt square tan tanh trunc",
) | named(F, "elu hardsigmoid hardswish hardtanh leaky_relu silu softplus")
BINARY = named(
    torch,
    "add atan2 div eq floor_divide fmod ge logaddexp logical_and lt maximum minimum mul pow "
    "remainder sub xlogy",
) | {"trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc")}
INTEGER_BINARY = named(
    torch,
    "add bitwise_and bitwise_left_shift bitwise_right_shift floor_divide fmod lt maximum mul "
    "remainder",
)
ALONG_ROWS = named(
    torch, "amax amin argmax argmin cumsum log_softmax logsumexp max mean min softmax sum var"
)


@pytest.mark.parametrize("op", UNARY.values(), ids=UNARY)
def test_unary(op):
    assert_matches_cpu(
        lambda device: [op(FLOATS.to(device, t)) for t in (torch.float32, torch.bfloat16)]
    )


@pytest.mark.parametrize("op", BINARY.values(), ids=BINARY)
def test_binary(op):
    assert_matches_cpu(lambda device: op(FLOATS.to(device)[:, None], FLOATS.to(device)))


@pytest.mark.parametrize("op", INTEGER_BINARY.values(), ids=INTEGER_BINARY)
def test_integer_binary(op):
    assert_matches_cpu(lambda device: op(INTEGERS.to(device)[:, None], INTEGERS.to(device)))


@pytest.mark.parametrize("op", ALONG_ROWS.values(), ids=ALONG_ROWS)
def test_reduction(op):
    rows = torch.tensor([[1, NAN, 3, NAN], [-INF] * 4, [INF, 1, INF, 0], [2, 2, -INF, 1]])
    assert_matches_cpu(lambda device: op(rows.to(device), 1))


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
