// Layer, batch and group normalization, with their gradients.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

struct Moments {
  Value mean;
  Value variance;
};

/// Both keep the reduced axes.
Moments moments_of(Value x, const Dims& axes) {
  const Value center = keep_axes(mean(x, axes), x, axes);
  const Value deviation = x - center;
  return {center, keep_axes(mean(deviation * deviation, axes), x, axes)};
}

Value inverse_deviation(Value variance, Value eps) {
  return rsqrt(variance + convert(eps, variance.dtype()));
}

/// The gradient of `x`, given that of `(x - mean) * inverse`, which is `normalized`.
Value through_moments(Value grad, Value normalized, Value inverse, const Dims& axes) {
  const auto average = [&](Value y) { return keep_axes(mean(y, axes), y, axes); };
  return inverse * (grad - average(grad) - normalized * average(grad * normalized));
}

/// The parameters' dtype: that of `x`, or float32 beside a narrower float.
DType parameter_dtype(Value x, Values parameters) {
  std::erase_if(parameters, [](Value parameter) { return !parameter; });
  if (parameters.empty()) return x.dtype();
  require_same_dtype(parameters);
  const DType dtype = parameters[0].dtype();
  require(dtype == x.dtype() || dtype == compute_type(x.dtype()), "mixed dtypes");
  return dtype;
}

Value if_wanted(int64_t wanted, Value x, DType dtype) {
  return wanted != 0 ? convert(x, dtype) : Value();
}

Dims trailing_axes(Value x, const Dims& shape) {
  Dims axes = axes_between(x.rank() - std::ssize(shape), x.rank());
  require(!shape.empty() && pick(x.dims(), axes) == shape, "the input does not end in ", shape);
  return axes;
}

Values layer_norm(Value input, const Dims& shape, Value weight, Value bias, Value eps) {
  const DType dtype = parameter_dtype(input, {weight, bias});
  require((!weight || weight.dims() == shape) && (!bias || bias.dims() == shape),
          "the parameters must have the normalized shape");
  supported_if(product(shape) > 0);
  const Value x = widen(input);
  const auto [center, variance] = moments_of(x, trailing_axes(x, shape));
  const Value inverse = inverse_deviation(variance, eps);
  Value y = (x - center) * inverse;
  if (weight) y = y * widen(weight);
  if (bias) y = y + widen(bias);
  return {convert(y, input.dtype()), convert(center, dtype), convert(inverse, dtype)};
}

Values layer_norm_backward(Value grad, Value input, const Dims& shape, Value center, Value inverse,
                           Value weight, Value bias, const Dims& wanted) {
  const Dims axes = trailing_axes(input, shape);
  const Dims outer = other_axes(input.rank(), axes);
  const Value g = widen(grad);
  inverse = keep_axes(widen(inverse), input, axes);
  const Value normalized = (widen(input) - keep_axes(widen(center), input, axes)) * inverse;
  const Value dx = through_moments(weight ? g * widen(weight) : g, normalized, inverse, axes);
  const DType dtype = parameter_dtype(input, {weight, bias});
  return {if_wanted(wanted[0], dx, input.dtype()),
          if_wanted(wanted[1], sum(g * normalized, outer), dtype),
          if_wanted(wanted[2], sum(g, outer), dtype)};
}

Value scale_and_shift(Value normalized, Value weight, Value bias) {
  if (weight) normalized = normalized * per_channel(weight, normalized);
  return bias ? normalized + per_channel(bias, normalized) : normalized;
}

/// After the op's own three results come the new running mean and variance, if they changed.
Values batch_norm(Value input, Value weight, Value bias, Value running_mean, Value running_variance,
                  bool training, Value momentum, Value eps) {
  const DType dtype = parameter_dtype(input, {weight, bias, running_mean, running_variance});
  require(bool(running_mean) == bool(running_variance), "running statistics come in pairs");
  supported_if(input.elements() > 0);
  const Value x = widen(input);
  if (!training) {
    const Value inverse = inverse_deviation(widen(running_variance), eps);
    const Value normalized = (x - per_channel(running_mean, x)) * per_channel(inverse, x);
    const Value nothing = full(x.builder(), {dtype, {0}}, 0);
    return {convert(scale_and_shift(normalized, weight, bias), input.dtype()), nothing, nothing};
  }

  const Dims axes = other_axes(x.rank(), {1});
  const auto [center, variance] = moments_of(x, axes);
  const Value inverse = inverse_deviation(variance, eps);
  Values results{convert(scale_and_shift((x - center) * inverse, weight, bias), input.dtype()),
                 convert(flatten(center), dtype), convert(flatten(inverse), dtype)};
  if (running_mean) {
    const Value count = extent(x, axes, x.dtype());
    const Value rate = convert(momentum, x.dtype());
    for (const auto& [running, current] :
         {std::pair(running_mean, center),
          std::pair(running_variance, variance * count / (count - 1))}) {
      results.push_back(
          convert(rate * reshape(current, running.dims()) + (1 - rate) * widen(running), dtype));
    }
  }
  return results;
}

Values batch_norm_backward(Value grad, Value input, Value weight, Value running_mean,
                           Value running_variance, Value saved_mean, Value saved_inverse,
                           bool training, Value eps, const Dims& wanted) {
  const Dims axes = other_axes(input.rank(), {1});
  const Value x = widen(input);
  const Value g = widen(grad);
  const Value inverse =
      per_channel(training ? saved_inverse : inverse_deviation(widen(running_variance), eps), x);
  const Value normalized = (x - per_channel(training ? saved_mean : running_mean, x)) * inverse;
  const Value dx = scale_and_shift(
      training ? through_moments(g, normalized, inverse, axes) : g * inverse, weight, {});
  const DType dtype = parameter_dtype(input, {weight, running_mean});
  return {if_wanted(wanted[0], dx, input.dtype()),
          if_wanted(wanted[1], sum(g * normalized, axes), dtype),
          if_wanted(wanted[2], sum(g, axes), dtype)};
}

Dims grouped_dims(int64_t batch, int64_t channels, int64_t pixels, int64_t groups) {
  require(groups > 0 && channels % groups == 0, "the groups must divide the channels");
  supported_if(batch * channels * pixels > 0);
  return {batch, groups, channels / groups * pixels};
}

Values group_norm(Value input, Value weight, Value bias, int64_t batch, int64_t channels,
                  int64_t pixels, int64_t groups, Value eps) {
  const DType dtype = parameter_dtype(input, {weight, bias});
  const Value x = reshape(widen(input), grouped_dims(batch, channels, pixels, groups));
  const auto [center, variance] = moments_of(x, {2});
  const Value inverse = inverse_deviation(variance, eps);
  const Value y = scale_and_shift(reshape((x - center) * inverse, input.dims()), weight, bias);
  return {convert(y, input.dtype()), convert(reshape(center, {batch, groups}), dtype),
          convert(reshape(inverse, {batch, groups}), dtype)};
}

Values group_norm_backward(Value grad, Value input, Value center, Value inverse, Value weight,
                           int64_t batch, int64_t channels, int64_t pixels, int64_t groups,
                           const Dims& wanted) {
  const Dims dims = grouped_dims(batch, channels, pixels, groups);
  const DType dtype = center.dtype();
  const Value g = widen(grad);
  inverse = reshape(widen(inverse), {batch, groups, 1});
  const Value normalized =
      (reshape(widen(input), dims) - reshape(widen(center), inverse.dims())) * inverse;
  const Value dx =
      through_moments(reshape(scale_and_shift(g, weight, {}), dims), normalized, inverse, {2});
  const Dims axes = other_axes(input.rank(), {1});
  return {if_wanted(wanted[0], reshape(dx, input.dims()), input.dtype()),
          if_wanted(wanted[1], sum(g * reshape(normalized, input.dims()), axes), dtype),
          if_wanted(wanted[2], sum(g, axes), dtype)};
}

TORUS_LOWERINGS(ops) {
  ops.add("native_layer_norm", layer_norm);
  ops.add("native_layer_norm_backward", layer_norm_backward);
  ops.add("native_batch_norm", batch_norm).channels_last_like({0}).wrapped();
  ops.add("native_batch_norm_backward", batch_norm_backward).channels_last_like({1});
  ops.add("native_group_norm", group_norm).channels_last_like({0});
  ops.add("native_group_norm_backward", group_norm_backward).channels_last_like({1});
}

}  // namespace
}  // namespace torus::ops
