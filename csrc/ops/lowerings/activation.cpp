// Activation functions and their gradients.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

constexpr double kGeluCubic = 0.044715;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

Value gelu_tanh(Value x) { return tanh(kSqrtTwoOverPi * (x + kGeluCubic * (x * x * x))); }

Value normal_cdf(Value x) { return 0.5 * (1 + erf(x * (1 / std::numbers::sqrt2))); }

Value gelu(Value x, const std::string& approximate) {
  return approximate == "tanh" ? 0.5 * x * (1 + gelu_tanh(x)) : x * normal_cdf(x);
}

Value gelu_backward(Value grad, Value x, const std::string& approximate) {
  if (approximate != "tanh") {
    return grad * (normal_cdf(x) + x * (kSqrtTwoOverPi / 2) * exp(-0.5 * x * x));
  }
  const Value t = gelu_tanh(x);
  const Value inner_slope = kSqrtTwoOverPi * (1 + 3 * kGeluCubic * (x * x));
  return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope);
}

Value silu_backward(Value grad, Value x) {
  const Value s = sigmoid(x);
  return grad * s * (1 + x * (1 - s));
}

Value elu(Value x, Unrounded alpha, Unrounded scale, Unrounded input_scale) {
  return select(x < 0, expm1(x * input_scale) * (alpha * scale), x * scale);
}

Value elu_backward(Value grad, Unrounded alpha, Unrounded scale, Unrounded input_scale,
                   bool is_result, Value x) {
  const Value below = is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return select(x <= 0, grad * input_scale * below, grad * scale);
}

Value softplus(Value x, Unrounded beta, Unrounded threshold) {
  return select(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
}

Value softplus_backward(Value grad, Value x, Unrounded beta, Unrounded threshold) {
  return select(x * beta > threshold, grad, grad * sigmoid(x * beta));
}

Value hard_sigmoid(Value x) { return min(max(x + 3, 0), 6) / 6; }

Value is_at_most(Value x, Value limit) {
  return convert(x, compute_type(x.dtype())) <= convert(limit, compute_type(x.dtype()));
}

Value threshold(Value x, Unconverted limit, Value replacement) {
  return select(is_at_most(x, limit), replacement, x);
}

Value mish_backward(Value grad, Value x) {
  const Value t = tanh(log1p(exp(x)));
  return grad * (t + x * sigmoid(x) * (1 - t * t));
}

Value outside(Value x, Value limit, Value chosen) {
  return select((x >= -limit) & (x <= limit), 0, chosen);
}

Value softshrink(Value x, Value limit) {
  return select(x > limit, x - limit, select(x < -limit, x + limit, x * 0));
}

/// The second result is scratch space of the CPU's, which our gradient does without.
Values log_sigmoid(Value x) {
  const Value wide = widen(x);
  return {convert(min(wide, 0) - log1p(exp(-abs(wide))), x.dtype()),
          full(x.builder(), {x.dtype(), {0}}, 0)};
}

Values halves(Value x, int64_t dim) {
  const int64_t axis = axis_of(x, dim);
  require(x.dim(axis) % 2 == 0, "the dimension must be even");
  const int64_t half = x.dim(axis) / 2;
  return {narrow(widen(x), axis, 0, half), sigmoid(narrow(widen(x), axis, half, half))};
}

Value glu_backward(Value grad, Value x, int64_t dim) {
  const Values parts = halves(x, dim);
  const Value g = widen(grad) * parts[1];
  return convert(concatenate({g, g * parts[0] * (1 - parts[1])}, axis_of(x, dim)), x.dtype());
}

Values prelu_backward(Value grad, Value x, Value slope) {
  return {select(x > 0, grad, slope * grad), select(x > 0, 0, x * grad)};
}

TORUS_LOWERINGS(ops) {
  ops.pointwise("relu", [](Value x) { return max(x, 0); }, Pointwise::kExact);
  ops.pointwise("threshold", threshold, Pointwise::kExact);
  ops.pointwise(
      "threshold_backward",
      [](Value grad, Value x, Unconverted limit) { return select(is_at_most(x, limit), 0, grad); },
      Pointwise::kExact);
  ops.pointwise("hardtanh_backward", [](Value grad, Value x, Unrounded low, Unrounded high) {
    return select((x <= low) | (x >= high), 0, grad);
  });
  ops.pointwise("leaky_relu", [](Value x, Unrounded slope) { return select(x > 0, x, x * slope); });
  ops.pointwise("leaky_relu_backward", [](Value grad, Value x, double slope, bool /*is_result*/) {
    return select(x > 0, grad, grad * slope);
  });
  ops.pointwise("gelu", gelu);
  ops.pointwise("gelu_backward", gelu_backward);
  ops.pointwise("silu", [](Value x) { return x / (1 + exp(-x)); }).complex();
  ops.pointwise("silu_backward", silu_backward);
  ops.pointwise("elu", elu);
  ops.pointwise("elu_backward", elu_backward);
  ops.pointwise("softplus", softplus);
  ops.pointwise("softplus_backward", softplus_backward);
  ops.pointwise("hardsigmoid", hard_sigmoid);
  ops.pointwise("hardsigmoid_backward",
                [](Value grad, Value x) { return select((x > -3) & (x < 3), grad / 6, 0); });
  ops.pointwise("hardswish", [](Value x) { return x * hard_sigmoid(x); });
  ops.pointwise("hardswish_backward", [](Value grad, Value x) {
    return select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad));
  });
  ops.pointwise("sigmoid_backward",
                [](Value grad, Value y) { return grad * conj(1 - y) * conj(y); })
      .complex();
  ops.pointwise("tanh_backward", [](Value grad, Value y) { return grad * conj(1 - y * y); })
      .complex();
  ops.pointwise("mish", [](Value x) { return x * tanh(log1p(exp(x))); });
  ops.pointwise("mish_backward", mish_backward);
  ops.pointwise(
      "hardshrink", [](Value x, Value limit) { return outside(x, limit, x); }, Pointwise::kExact);
  ops.pointwise("softshrink", softshrink);
  ops.pointwise(
      "hardshrink_backward softshrink_backward",
      [](Value grad, Value x, Value limit) { return outside(x, limit, grad); }, Pointwise::kExact);
  ops.add("log_sigmoid_forward", log_sigmoid);
  ops.add("log_sigmoid_backward", [](Value grad, Value x, Value /*scratch*/) {
    return convert(widen(grad) * sigmoid(-widen(x)), x.dtype());
  });
  ops.add("glu",
          [](Value x, int64_t dim) {
            const Values parts = halves(x, dim);
            return convert(parts[0] * parts[1], x.dtype());
          })
      .laid_out(Layout::kLikeInput);
  ops.add("glu_backward", glu_backward);
  ops.pointwise("_prelu_kernel", [](Value x, Value slope) { return select(x > 0, x, slope * x); });
  ops.add("_prelu_kernel_backward", prelu_backward).laid_out(Layout::kLikeInput);
}

}  // namespace
}  // namespace torus::ops
