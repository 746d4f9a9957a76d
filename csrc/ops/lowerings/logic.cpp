// Pointwise comparisons, bit operations and selections.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

auto comparison(std::string_view direction) {
  return [direction](Value a, Value b) { return compare(direction, a, b); };
}

auto operation(Prim prim) {
  return [prim](Value a, Value b) { return binary(prim, a, b); };
}

auto logical(Prim prim) {
  return [prim](Value a, Value b) {
    return binary(prim, convert(a, DType::kBool), convert(b, DType::kBool));
  };
}

Value shift_right(Value a, Value b) {
  return binary(is_signed(a.dtype()) ? Prim::kShiftRightSigned : Prim::kShiftRight, a, b);
}

template <class Integer>
double saturated(double bound) {
  return std::clamp<double>(bound, std::numeric_limits<Integer>::min(),
                            std::numeric_limits<Integer>::max());
}

/// A bound beyond an integer type's range does nothing. The CPU refuses one that excludes it all.
Value bound_for(Value x, Value bound) {
  switch (x.dtype()) {
    case DType::kU8:
      return derive(bound, x.dtype(), saturated<uint8_t>);
    case DType::kI8:
      return derive(bound, x.dtype(), saturated<int8_t>);
    case DType::kI16:
      return derive(bound, x.dtype(), saturated<int16_t>);
    case DType::kI32:
      return derive(bound, x.dtype(), saturated<int32_t>);
    default:  // Only a number beyond int64 arrives as uint64.
      return x.dtype() == DType::kI64 && bound.dtype() == DType::kU64
                 ? highest(x.builder(), x.dtype())
                 : convert(bound, x.dtype());
  }
}

Value clamp(Value x, Unconverted low, Unconverted high) {
  if (low) x = max(x, bound_for(x, low));
  return high ? min(x, bound_for(x, high)) : x;
}

/// Tensors wrap around, even those that are a number on the host.
Value clamp_by_tensors(Value x, Value low, Value high) {
  if (low) x = max(x, low);
  return high ? min(x, high) : x;
}

Value where(Unconverted condition, Value a, Value b) {
  return select(convert(condition, DType::kBool), a, b);
}

Value masked_fill(Call& call, Value x, Value mask, Value filler) {
  require(filler.rank() == 0, "the value must be a scalar");
  if (is_complex(filler.dtype()) && !is_complex(x.dtype()) && filler.node().prim != Prim::kScalar) {
    call.check(ne(imag(filler), 0), ErrorKind::kRuntime,
               "value cannot be converted to type of self without overflow");
  }
  return select(mask, convert(filler, x.dtype()), x);
}

Values assert_true(Call& call, Value x, const std::string& message) {
  require(x.elements() == 1, "expected a single value");
  call.check(eq(x, 0), ErrorKind::kRuntime, message);
  return {};
}

TORUS_LOWERINGS(ops) {
  ops.pointwise("eq.Tensor eq.Scalar", comparison("EQ"), Pointwise::kCommon).complex();
  ops.pointwise("ne.Tensor ne.Scalar", comparison("NE"), Pointwise::kCommon).complex();
  ops.pointwise("lt.Tensor lt.Scalar", comparison("LT"), Pointwise::kCommon);
  ops.pointwise("le.Tensor le.Scalar", comparison("LE"), Pointwise::kCommon);
  ops.pointwise("gt.Tensor gt.Scalar", comparison("GT"), Pointwise::kCommon);
  ops.pointwise("ge.Tensor ge.Scalar", comparison("GE"), Pointwise::kCommon);

  ops.pointwise("logical_and", logical(Prim::kAnd), Pointwise::kCommon).complex();
  ops.pointwise("logical_or", logical(Prim::kOr), Pointwise::kCommon).complex();
  ops.pointwise("logical_xor", logical(Prim::kXor), Pointwise::kCommon).complex();
  ops.pointwise("bitwise_and.Tensor", operation(Prim::kAnd));
  ops.pointwise("bitwise_or.Tensor", operation(Prim::kOr));
  ops.pointwise("bitwise_xor.Tensor", operation(Prim::kXor));
  ops.pointwise("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar",
                operation(Prim::kShiftLeft));
  ops.pointwise("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", shift_right);

  ops.pointwise("maximum clamp_min.Tensor", operation(Prim::kMaximum), Pointwise::kExact);
  ops.pointwise("minimum clamp_max.Tensor", operation(Prim::kMinimum), Pointwise::kExact);
  ops.pointwise(
      "fmax", [](Value a, Value b) { return select((a >= b) | is_nan(b), a, b); },
      Pointwise::kExact);
  ops.pointwise(
      "fmin", [](Value a, Value b) { return select((a <= b) | is_nan(b), a, b); },
      Pointwise::kExact);
  ops.pointwise(
      "heaviside",
      [](Value x, Value at_zero) { return select(eq(x, 0), at_zero, convert(x > 0, x.dtype())); },
      Pointwise::kExact);
  ops.pointwise("clamp hardtanh", clamp, Pointwise::kExact);
  ops.pointwise("clamp.Tensor", clamp_by_tensors, Pointwise::kExact);
  ops.pointwise(
      "clamp_min", [](Value x, Unconverted low) { return clamp(x, low, {}); }, Pointwise::kExact);
  ops.pointwise(
      "clamp_max", [](Value x, Unconverted high) { return clamp(x, {}, high); }, Pointwise::kExact);
  ops.pointwise("where.self", where, Pointwise::kExact).complex();
  ops.add("masked_fill.Scalar masked_fill.Tensor", masked_fill).complex();
  ops.add("_assert_async.msg", assert_true);
  ops.add("_assert_async", [](Call& call, Value x) {
    return assert_true(call, x, "Expected Tensor with single nonzero value, but got zero");
  });
}

}  // namespace
}  // namespace torus::ops
