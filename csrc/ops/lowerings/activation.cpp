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

Value elu(Value x, Value alpha, Value scale, Value input_scale) {
  return select(x < 0, expm1(x * input_scale) * (alpha * scale), x * scale);
}

Value elu_backward(Value grad, Value alpha, Value scale, Value input_scale, bool is_result,
                   Value x) {
  const Value below = is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return select(x <= 0, grad * input_scale * below, grad * scale);
}

Value softplus(Value x, Value beta, Value threshold) {
  return select(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
}

Value softplus_backward(Value grad, Value x, Value beta, Value threshold) {
  return select(x * beta > threshold, grad, grad * sigmoid(x * beta));
}

Value hard_sigmoid(Value x) { return min(max(x + 3, 0), 6) / 6; }

/// Compared in the tensor's own dtype, so that a rounded bound and a rounded element are equal.
Value threshold(Value x, Value limit, Value replacement) {
  return select(x <= limit, replacement, x);
}

TORUS_LOWERINGS(ops) {
  ops.pointwise("relu", [](Value x) { return max(x, 0); }, Pointwise::kExact);
  ops.pointwise("threshold", threshold, Pointwise::kExact);
  ops.pointwise(
      "threshold_backward",
      [](Value grad, Value x, Value limit) { return select(x <= limit, 0, grad); },
      Pointwise::kExact);
  ops.pointwise("hardtanh_backward", [](Value grad, Value x, Value low, Value high) {
    return select((x <= low) | (x >= high), 0, grad);
  });
  ops.pointwise("leaky_relu", [](Value x, Value slope) { return select(x > 0, x, x * slope); });
  ops.pointwise("leaky_relu_backward", [](Value grad, Value x, double slope, bool /*is_result*/) {
    return select(x > 0, grad, grad * slope);
  });
  ops.pointwise("gelu", gelu);
  ops.pointwise("gelu_backward", gelu_backward);
  ops.pointwise("silu", [](Value x) { return x / (1 + exp(-x)); });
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
  ops.pointwise("sigmoid_backward", [](Value grad, Value y) { return grad * (1 - y) * y; });
  ops.pointwise("tanh_backward", [](Value grad, Value y) { return grad * (1 - y * y); });
}

}  // namespace
}  // namespace torus::ops
