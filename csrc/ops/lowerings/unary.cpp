// Pointwise functions of one tensor.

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

Value sinh(Value x) {
  const Value large = half_exp(x) - 0.25 / half_exp(x);
  return select(abs(x) < 1, unary(Prim::kSinh, x), select(x < 0, -large, large));
}

Value sign(Value x) {
  if (x.dtype() == DType::kBool) return x;
  return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
}

Value sign_bit(Value x) {
  if (!is_float(x.dtype())) return x < 0;
  // Narrowing keeps the sign of zeros and NaNs, and a TPU cannot look at a float64's bits.
  return bitcast(convert(x, DType::kF32), DType::kI32) < 0;
}

Value nan_to_num(Value x, optional<double> nan, optional<double> high, optional<double> low) {
  if (!is_float(x.dtype())) return x;
  double largest = std::numeric_limits<double>::max();
  if (x.dtype() == DType::kF32) largest = std::numeric_limits<float>::max();
  if (x.dtype() == DType::kBF16) largest = 0x1.fep127;
  if (x.dtype() == DType::kF16) largest = 65504;
  const Value finite = select(eq(x, kInfinity), high.value_or(largest),
                              select(eq(x, -kInfinity), low.value_or(-largest), x));
  return select(is_nan(x), nan.value_or(0), finite);
}

TORUS_LOWERINGS(ops) {
  ops.pointwise("exp", ir::exp).complex();
  ops.pointwise("exp2", [](Value x) { return pow(2, x); });
  ops.pointwise("expm1", ir::expm1);
  ops.pointwise("log", ir::log);
  ops.pointwise("log1p", ir::log1p);
  ops.pointwise("log2", [](Value x) { return log(x) * std::numbers::log2e; });
  ops.pointwise("log10", [](Value x) { return log(x) * std::numbers::log10e; });
  ops.pointwise("sqrt", ir::sqrt);
  ops.pointwise("rsqrt", ir::rsqrt);
  ops.pointwise("reciprocal", [](Value x) { return 1 / x; });
  ops.pointwise("sigmoid", sigmoid);

  ops.pointwise("sin", primitive(Prim::kSin));
  ops.pointwise("cos", primitive(Prim::kCos));
  ops.pointwise("tan", primitive(Prim::kTan));
  ops.pointwise("asin", primitive(Prim::kAsin));
  ops.pointwise("acos", primitive(Prim::kAcos));
  ops.pointwise("atan", [](Value x) { return binary(Prim::kAtan2, x, 1); });
  ops.pointwise("sinh", sinh);
  ops.pointwise("cosh", [](Value x) { return half_exp(x) + 0.25 / half_exp(x); });
  ops.pointwise("tanh", ir::tanh);
  ops.pointwise("asinh", primitive(Prim::kAsinh));
  ops.pointwise("acosh", primitive(Prim::kAcosh));
  ops.pointwise("atanh", primitive(Prim::kAtanh));
  ops.pointwise("erf", ir::erf);
  ops.pointwise("erfc", primitive(Prim::kErfc));
  ops.pointwise("erfinv", primitive(Prim::kErfInv));

  ops.pointwise("floor", ir::floor);
  ops.pointwise("ceil", ir::ceil);
  ops.pointwise("trunc", ir::trunc);
  ops.pointwise("frac", [](Value x) { return x - trunc(x); });
  ops.pointwise("round", [](Value x) { return is_float(x.dtype()) ? unary(Prim::kRound, x) : x; });
  ops.pointwise("sign sgn", sign);
  ops.pointwise("neg", [](Value x) { return -x; }, Pointwise::kExact).complex();
  ops.pointwise("abs", ir::abs, Pointwise::kCommon).complex();
  ops.pointwise("_conj_physical", conj, Pointwise::kExact).complex();
  ops.pointwise("nan_to_num", nan_to_num, Pointwise::kExact);
  ops.pointwise("bitwise_not", primitive(Prim::kNot));

  ops.pointwise("isnan", is_nan, Pointwise::kCommon).complex();
  ops.pointwise("isinf", is_inf, Pointwise::kCommon).complex();
  ops.pointwise("signbit", sign_bit, Pointwise::kCommon);
  ops.pointwise("logical_not", [](Value x) { return eq(x, 0); }, Pointwise::kCommon).complex();
}

}  // namespace
}  // namespace torus::ops
