// Softmax and its logarithm, with their gradients.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value sum_along(Value x, const Dims& axes) { return keep_axes(sum(x, axes), x, axes); }

Value largest_along(Value x, const Dims& axes) {
  return keep_axes(reduce(Prim::kMaximum, x, axes), x, axes);
}

Value normalized_exp(Value x, Value largest, const Dims& axes) {
  const Value weights = exp(x - largest);
  return weights / sum_along(weights, axes);
}

Value softmax(Value x, int64_t dim, bool half_to_float) {
  const Dims axes = axes_of(x, Dims{dim});
  const Value wide = widen(x);
  const Value result = normalized_exp(wide, largest_along(wide, axes), axes);
  return half_to_float ? result : convert(result, x.dtype());
}

/// Attention's softmax, in which a row that is masked throughout gives zeros.
Value safe_softmax(Value x, int64_t dim, optional<DType> dtype) {
  x = convert(x, dtype.value_or(x.dtype()));
  const Dims axes = axes_of(x, Dims{dim});
  const Value wide = widen(x);
  const Value largest = largest_along(wide, axes);
  return convert(select(eq(largest, -kInfinity), 0, normalized_exp(wide, largest, axes)),
                 x.dtype());
}

Value log_softmax(Value x, int64_t dim, bool half_to_float) {
  const Dims axes = axes_of(x, Dims{dim});
  const Value wide = widen(x);
  const Value shifted = wide - largest_along(wide, axes);
  const Value result = shifted - log(sum_along(exp(shifted), axes));
  return half_to_float ? result : convert(result, x.dtype());
}

Value softmax_backward(Value grad, Value output, int64_t dim, DType input_dtype) {
  const Value g = widen(grad);
  const Value y = widen(output);
  return convert(y * (g - sum_along(g * y, axes_of(y, Dims{dim}))), input_dtype);
}

Value log_softmax_backward(Value grad, Value output, int64_t dim, DType input_dtype) {
  const Value g = widen(grad);
  return convert(g - exp(widen(output)) * sum_along(g, axes_of(g, Dims{dim})), input_dtype);
}

TORUS_LOWERINGS(ops) {
  ops.add("_softmax", softmax);
  ops.add("_safe_softmax", safe_softmax);
  ops.add("_log_softmax", log_softmax);
  ops.add("_softmax_backward_data", softmax_backward);
  ops.add("_log_softmax_backward_data", log_softmax_backward);
}

}  // namespace
}  // namespace torus::ops
