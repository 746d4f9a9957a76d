// Pointwise arithmetic on several operands.

#include <cmath>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

void check_divisor(Call& call, Value divisor) {
  if (is_integer(divisor.dtype()))
    call.check(eq(divisor, 0), ErrorKind::kRuntime, "ZeroDivisionError");
}

Value truncated_remainder(Call& call, Value a, Value b) {
  check_divisor(call, b);
  return a % b;
}

/// Whether division toward zero, which left `rest`, rounded up.
Value rounded_up(Value rest, Value divisor) { return ne(rest, 0) & ne(rest < 0, divisor < 0); }

Value floored_remainder(Call& call, Value a, Value b) {
  const Value rest = truncated_remainder(call, a, b);
  return select(rounded_up(rest, b), rest + b, rest);
}

Value floor_divide(Call& call, Value a, Unrounded b) {
  const Value rest = truncated_remainder(call, a, b);
  const Value excess = convert(rounded_up(rest, b), a.dtype());
  if (!is_float(a.dtype())) return a / b - excess;
  // The quotient of `a - rest` is whole but for rounding, unlike that of `a`.
  const Value whole = unary(Prim::kRound, (a - rest) / b - excess);
  return select(eq(b, 0), a / b, select(eq(whole, 0), a / b * 0, whole));
}

Value divide(Call& call, Value a, Unrounded b, const optional<std::string>& rounding) {
  if (!rounding) return a / b;
  if (*rounding == "floor") return floor_divide(call, a, b);
  check_divisor(call, b);
  // The CPU rounds the quotient to a narrow float first, unless the divisor is a single number.
  return trunc(b.rank() == 0 ? a / b : convert(convert(a / b, call.result_dtype), a.dtype()));
}

Value whole_power(Value x, uint64_t exponent) {
  if (exponent == 0) return like(x, 1);
  if (exponent == 1) return x;
  const Value half = whole_power(x * x, exponent / 2);
  return exponent % 2 == 0 ? half : half * x;
}

Value power_of_number(Call& call, Value x, Number exponent) {
  const double e = exponent.real;
  if (!is_inexact(x.dtype())) return whole_power(x, exponent.integer);
  if (e == 0.5) return sqrt(x);
  if (e == -0.5) return rsqrt(x);
  if (e == std::trunc(e) && e >= -2 && e <= 3) {
    const Value raised = whole_power(x, static_cast<uint64_t>(std::abs(e)));
    return e < 0 ? 1 / raised : raised;
  }
  return pow(x, convert(call.builder.constant(call.result_dtype, e), x.dtype()));
}

Value power(Value base, Value exponent) {
  if (is_inexact(base.dtype())) return pow(base, exponent);
  supported_if(base.dtype() != DType::kBool);
  // XLA looks only at the low bits of an integer exponent.
  const Dims dims = broadcast_dims(base.dims(), exponent.dims());
  const Value raised = loop_while(
      {broadcast_to(like(base, 1), dims), base, exponent},
      [](Value /*round*/, const Values& state) { return state[2] > 0; },
      [](Value /*round*/, const Values& state) {
        const Value odd = ne(state[2] & 1, 0);
        return Values{select(odd, state[0] * state[1], state[0]), state[1] * state[1],
                      state[2] / 2};
      })[0];
  return select(exponent < 0, select(eq(abs(base), 1), select(ne(exponent & 1, 0), base, 1), 0),
                raised);
}

// Each half is exact at its own end.
Value lerp(Value start, Value end, Unrounded weight) {
  const Value near_start = abs(weight) < 0.5;
  return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start);
}

Value copy_sign(Value x, Value from) { return select(sign_bit(from), -abs(x), abs(x)); }

Value hypot(Value a, Value b) {
  const Value large = max(abs(a), abs(b));
  const Value ratio = select(eq(large, 0), 0, min(abs(a), abs(b)) / large);
  return select(is_inf(a) | is_inf(b), kInfinity, large * sqrt(1 + ratio * ratio));
}

Value gcd(Value a, Value b) {
  const Dims dims = broadcast_dims(a.dims(), b.dims());
  return loop_while(
      {broadcast_to(abs(a), dims), broadcast_to(abs(b), dims)},
      [](Value /*round*/, const Values& pair) { return ne(pair[0], 0); },
      [](Value /*round*/, const Values& pair) {
        const Value done = eq(pair[0], 0);
        return Values{select(done, 0, pair[1] % pair[0]), select(done, pair[1], pair[0])};
      })[1];
}

Value lcm(Value a, Value b) {
  const Value divisor = gcd(a, b);
  return select(eq(divisor, 0), 0, abs(a / divisor * b));
}

Value log_add_exp2(Value a, Value b) {
  return select(is_inf(a) & eq(a, b), a,
                max(a, b) + log1p(pow(2, -abs(a - b))) * std::numbers::log2e);
}

TORUS_LOWERINGS(ops) {
  ops.pointwise("add.Tensor add.Scalar",
                [](Value a, Value b, Factor alpha) { return a + alpha.times(b); })
      .complex();
  ops.pointwise("sub.Tensor sub.Scalar",
                [](Value a, Value b, Factor alpha) { return a - alpha.times(b); })
      .complex();
  ops.pointwise("rsub.Tensor rsub.Scalar",
                [](Value a, Value b, Factor alpha) { return b - alpha.times(a); })
      .complex();
  ops.pointwise("mul.Tensor mul.Scalar", [](Value a, Unrounded b) { return a * b; }).complex();
  ops.pointwise("div.Tensor div.Scalar", [](Value a, Unrounded b) { return a / b; }).complex();
  ops.pointwise("div.Tensor_mode div.Scalar_mode", divide).complex();
  ops.pointwise("floor_divide floor_divide.Scalar", floor_divide);
  ops.pointwise("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", floored_remainder);
  ops.pointwise("fmod.Tensor fmod.Scalar", truncated_remainder);

  ops.pointwise("pow.Tensor_Scalar", power_of_number).complex();
  ops.pointwise("pow.Tensor_Tensor pow.Scalar", power).complex();
  ops.pointwise("atan2", [](Value a, Value b) { return binary(Prim::kAtan2, a, b); });
  ops.pointwise("logaddexp", log_add_exp);
  ops.pointwise("logaddexp2", log_add_exp2);
  ops.pointwise("copysign.Tensor", copy_sign, Pointwise::kExact);
  ops.pointwise("hypot", hypot);
  ops.pointwise("gcd", gcd);
  ops.pointwise("lcm", lcm);
  ops.pointwise(
      "nextafter", [](Value a, Value b) { return binary(Prim::kNextAfter, a, b); },
      Pointwise::kExact);
  ops.pointwise(
         "polar",
         [](Value size, Value angle) { return complex(size * cos(angle), size * sin(angle)); },
         Pointwise::kCommon)
      .exact_out();
  ops.pointwise("xlogy.Tensor",
                [](Value x, Value y) { return select(eq(x, 0) & ~is_nan(y), 0, x * log(y)); });
  ops.pointwise("complex", ir::complex, Pointwise::kCommon).exact_out();

  ops.pointwise("addcmul",
                [](Value self, Value a, Value b, Unrounded scale) { return self + scale * a * b; })
      .complex();
  ops.pointwise("addcdiv",
                [](Value self, Value a, Value b, Unrounded scale) { return self + scale * a / b; })
      .complex();
  ops.pointwise("lerp.Scalar lerp.Tensor", lerp).complex();
}

}  // namespace
}  // namespace torus::ops
