// Pointwise functions of one tensor.

#include <cmath>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

auto primitive(Prim prim) {
  return [prim](Value x) { return unary(prim, x); };
}

/// `exp(|x|) / 2`, which overflows no sooner than it must. XLA's own form loses several bits.
Value half_exp(Value x) {
  const Value size = abs(x);
  return select(size < 80, 0.5 * exp(size), (std::numbers::e / 2) * exp(size - 1));
}

Value cosh(Value x) {
  if (is_complex(x.dtype())) return cos(complex(-imag(x), real(x)));
  return half_exp(x) + 0.25 / half_exp(x);
}

Value sinh(Value x) {
  if (is_complex(x.dtype()))
    return complex(sinh(real(x)) * cos(imag(x)), cosh(real(x)) * sin(imag(x)));
  const Value large = half_exp(x) - 0.25 / half_exp(x);
  return select(abs(x) < 1, unary(Prim::kSinh, x), select(x < 0, -large, large));
}

/// Takes out the nearest whole power of `base` first, so that it is exact at those powers, and on
/// the right side of them nearby.
auto logarithm_to(double base) {
  return [base](Value x) {
    const double scale = 1 / std::log(base);
    const Value estimate = log(x) * scale;
    if (is_complex(x.dtype())) return estimate;
    const int most =
        static_cast<int>(std::log(x.dtype() == DType::kF64 ? 0x1p1022 : 0x1p126) * scale);
    const Value whole = unary(Prim::kRound, min(max(estimate, -most), most));
    const Value bits = convert(abs(whole), DType::kI32);
    Value power = like(x, 1);
    for (int bit = 1; bit <= most; bit *= 2) {
      power = select(ne(bits & bit, 0), power * std::pow(base, bit), power);
    }
    const Value excess = select(whole < 0, x * power - 1, (x - power) / power);
    return select(is_finite(estimate), whole + log1p(excess) * scale, estimate);
  };
}

Value nan_to_num(Value x, optional<double> nan, optional<double> high, optional<double> low) {
  if (is_complex(x.dtype()))
    return complex(nan_to_num(real(x), nan, high, low), nan_to_num(imag(x), nan, high, low));
  if (!is_float(x.dtype())) return x;
  double largest = std::numeric_limits<double>::max();
  if (x.dtype() == DType::kF32) largest = std::numeric_limits<float>::max();
  if (x.dtype() == DType::kBF16) largest = 0x1.fep127;
  if (x.dtype() == DType::kF16) largest = 65504;
  const Value finite = select(eq(x, kInfinity), high.value_or(largest),
                              select(eq(x, -kInfinity), low.value_or(-largest), x));
  return select(is_nan(x), nan.value_or(0), finite);
}

Value angle(Call& call, Value x) {
  if (is_complex(x.dtype())) return binary(Prim::kAtan2, imag(x), real(x));
  x = convert(x, call.result_dtype);
  return select(is_nan(x), x, select(ir::sign_bit(x), std::numbers::pi, like(x, 0)));
}

/// The scales are data, since XLA would multiply by a constant divisor's inexact reciprocal.
Value round_to_decimals(Value x, Unrounded decimals) {
  if (!is_float(x.dtype())) return x;
  const Value up =
      derive(decimals, x.dtype(), [](double d) { return std::pow(10, std::max(d, 0.0)); });
  const Value down =
      derive(decimals, x.dtype(), [](double d) { return std::pow(10, std::max(-d, 0.0)); });
  return unary(Prim::kRound, x * up / down) * down / up;
}

/// On the bits, since arithmetic would flush a denormal number.
Values frexp(Value self) {
  const Value x = widen(self);
  const bool is_double = x.dtype() == DType::kF64;
  const int digits = is_double ? 52 : 23;
  const int half_exponent = is_double ? 1022 : 126;
  const DType word = is_double ? DType::kI64 : DType::kI32;
  const Value unit = x.builder().integer(word, int64_t{1} << digits);
  const Value size = bitcast(x, word) & highest(x.builder(), word);
  const Value denormal = size < unit;
  const Value bits = select(denormal, bitcast(convert(size, x.dtype()), word), size);
  const Value exponent =
      bits / unit - select(denormal, 2 * half_exponent + digits, like(bits, half_exponent));
  const Value mantissa = bitcast(bits % unit + unit * half_exponent, x.dtype());
  const Value ordinary = is_finite(x) & ne(size, 0);
  return {convert(select(ordinary, select(sign_bit(x), -mantissa, mantissa), x), self.dtype()),
          convert(select(ordinary, exponent, 0), DType::kI32)};
}

TORUS_LOWERINGS(ops) {
  ops.pointwise("exp", ir::exp).complex();
  ops.pointwise(
         "exp2",
         [](Value x) { return is_complex(x.dtype()) ? exp(x * std::numbers::ln2) : pow(2, x); })
      .complex();
  ops.pointwise("expm1", ir::expm1).complex();
  ops.pointwise("log", ir::log).complex();
  ops.pointwise("log1p", ir::log1p).complex();
  ops.pointwise("log2", logarithm_to(2)).complex();
  ops.pointwise("log10", logarithm_to(10)).complex();
  ops.pointwise("sqrt", ir::sqrt).complex();
  ops.pointwise("rsqrt", ir::rsqrt).complex();
  ops.pointwise("reciprocal", [](Value x) { return 1 / x; }).complex();
  ops.pointwise("sigmoid", sigmoid).complex();

  ops.pointwise("sin", primitive(Prim::kSin)).complex();
  ops.pointwise("cos", primitive(Prim::kCos)).complex();
  ops.pointwise("tan", primitive(Prim::kTan)).complex();
  ops.pointwise("asin", primitive(Prim::kAsin)).complex();
  ops.pointwise("acos", primitive(Prim::kAcos)).complex();
  ops.pointwise("atan",
                [](Value x) {
                  return is_complex(x.dtype()) ? unary(Prim::kAtan, x) : binary(Prim::kAtan2, x, 1);
                })
      .complex();
  ops.pointwise("sinh", sinh).complex();
  ops.pointwise("cosh", cosh).complex();
  ops.pointwise("tanh", ir::tanh).complex();
  ops.pointwise("asinh", primitive(Prim::kAsinh)).complex();
  ops.pointwise("acosh", primitive(Prim::kAcosh)).complex();
  ops.pointwise("atanh", primitive(Prim::kAtanh)).complex();
  ops.pointwise("erf", ir::erf);
  ops.pointwise("erfc", primitive(Prim::kErfc));
  ops.pointwise("erfinv", primitive(Prim::kErfInv));

  ops.pointwise("floor", ir::floor);
  ops.pointwise("ceil", ir::ceil);
  ops.pointwise("trunc", ir::trunc);
  ops.pointwise("frac", [](Value x) { return x - trunc(x); });
  ops.pointwise("round", [](Value x) { return is_float(x.dtype()) ? unary(Prim::kRound, x) : x; });
  ops.pointwise("sign sgn", ir::sign).complex();
  ops.pointwise("neg", [](Value x) { return -x; }, Pointwise::kExact).complex();
  ops.pointwise("abs", ir::abs, Pointwise::kCommon).complex();
  ops.pointwise("_conj_physical", ir::conj, Pointwise::kExact).complex();
  ops.pointwise("nan_to_num", nan_to_num, Pointwise::kExact).complex();
  ops.pointwise("round.decimals", round_to_decimals);
  ops.pointwise("angle", angle, Pointwise::kCommon).complex();
  ops.add("frexp.Tensor", frexp).laid_out(Layout::kLikeInput);
  ops.pointwise("bitwise_not", primitive(Prim::kNot));

  ops.pointwise("isnan", is_nan, Pointwise::kCommon).complex();
  ops.pointwise("isinf", is_inf, Pointwise::kCommon).complex();
  ops.pointwise("isposinf", [](Value x) { return is_inf(x) & (x > 0); }, Pointwise::kCommon);
  ops.pointwise("isneginf", [](Value x) { return is_inf(x) & (x < 0); }, Pointwise::kCommon);
  ops.pointwise("signbit", ir::sign_bit, Pointwise::kCommon);
  ops.pointwise("logical_not", [](Value x) { return eq(x, 0); }, Pointwise::kCommon).complex();
}

}  // namespace
}  // namespace torus::ops
