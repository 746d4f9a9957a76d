// Convolutions in any number of dimensions, plain and transposed, with their gradients.

#include <algorithm>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

/// A plain convolution's geometry. A transposed one is its gradient, so three maps serve both.
class Convolution {
 public:
  Convolution(Call& call, Value weight, const Dims& stride, const Dims& padding,
              const Dims& dilation, int64_t groups, bool has_bias = false)
      : spatial_(axes_between(2, weight.rank())),
        kernel_(pick(weight.dims(), spatial_)),
        stride_(per_axis(stride, std::ssize(spatial_))),
        padding_(per_axis(padding, std::ssize(spatial_))),
        dilation_(per_axis(dilation, std::ssize(spatial_))),
        groups_(groups),
        // Sums are in float32 either way. A GPU would widen the operands to give that result.
        result_(weight.dtype() == DType::kBF16 && !has_bias ? DType::kBF16
                                                            : compute_type(weight.dtype())),
        precision_(call.precision_for(weight.dtype())) {
    require(!spatial_.empty() && groups > 0 && std::ranges::min(padding_) >= 0, "bad geometry");
    supported_if(is_float(weight.dtype()) && size_of(weight.dtype()) > 1 && weight.elements() > 0);
  }

  Dims image_size(Value x) const { return pick(x.dims(), spatial_); }

  Value apply(Value input, Value weight) const {
    return convolve(input, weight,
                    {.strides = stride_, .low = padding_, .high = padding_, .dilations = dilation_},
                    groups_, Contraction::kChannels, result_, precision_);
  }

  /// Maps an output back to an input whose images have `size`.
  Value apply_transposed(Value output, Value weight, const Dims& size) const {
    Window window{
        .strides = Dims(size.size(), 1), .dilations = dilation_, .input_dilations = stride_};
    for (size_t i = 0; i < size.size(); ++i) {
      window.low.push_back(reach(i) - padding_[i]);
      window.high.push_back(size[i] + padding_[i] - spread(output, i));
    }
    const int64_t outputs = weight.dim(0) / groups_;
    const Value by_group = reshape(weight, joined({groups_, outputs, weight.dim(1)}, kernel_));
    const Value swapped = transpose(by_group, joined({0, 2, 1}, axes_between(3, by_group.rank())));
    const Value kernel = reshape(swapped, joined({groups_ * weight.dim(1), outputs}, kernel_));
    return convolve(output, reverse(kernel, spatial_), window, groups_, Contraction::kChannels,
                    result_, precision_);
  }

  Value weight_gradient(Value input, Value output_gradient) const {
    Window window{.strides = dilation_, .low = padding_, .dilations = stride_};
    for (size_t i = 0; i < kernel_.size(); ++i) {
      window.high.push_back(reach(i) + spread(output_gradient, i) - input.dim(spatial_[i]) -
                            padding_[i]);
    }
    return convolve(input, output_gradient, window, groups_, Contraction::kBatch, result_,
                    precision_);
  }

  Dims transposed_size(Value x, const Dims& output_padding) const {
    Dims size = per_axis(output_padding, std::ssize(spatial_));
    for (size_t i = 0; i < size.size(); ++i) {
      require(size[i] >= 0 && size[i] < std::max(stride_[i], dilation_[i]), "bad output padding");
      size[i] += spread(x, i) + reach(i) - 2 * padding_[i];
    }
    return size;
  }

 private:
  /// The distance from the kernel's first tap to its last.
  int64_t reach(size_t i) const { return dilation_[i] * (kernel_[i] - 1); }
  /// The length of an output once it is spread out by the stride.
  int64_t spread(Value output, size_t i) const {
    return (output.dim(spatial_[i]) - 1) * stride_[i] + 1;
  }

  Dims spatial_, kernel_, stride_, padding_, dilation_;
  int64_t groups_;
  DType result_;
  Precision precision_;
};

Value convolution(Call& call, Value input, Value weight, Value bias, const Dims& stride,
                  const Dims& padding, const Dims& dilation, bool transposed,
                  const Dims& output_padding, int64_t groups) {
  require_same_dtype({input, weight, bias});
  const Convolution geometry(call, weight, stride, padding, dilation, groups, bool(bias));
  require(product(geometry.image_size(input)) > 0, "the images are empty");
  Value y = transposed ? geometry.apply_transposed(input, weight,
                                                   geometry.transposed_size(input, output_padding))
                       : geometry.apply(input, weight);
  require(!bias || bias.rank() == 1, "the bias must be a vector");
  return convert(bias ? y + per_channel(bias, y) : y, input.dtype());
}

Values convolution_backward(Call& call, Value grad, Value input, Value weight,
                            const optional<Dims>& /*bias_sizes*/, const Dims& stride,
                            const Dims& padding, const Dims& dilation, bool transposed,
                            const Dims& /*output_padding*/, int64_t groups, const Dims& wanted) {
  require_same_dtype({grad, input, weight});
  const Convolution geometry(call, weight, stride, padding, dilation, groups);
  Values results{
      transposed ? geometry.apply(grad, weight)
                 : geometry.apply_transposed(grad, weight, geometry.image_size(input)),
      transposed ? geometry.weight_gradient(grad, input) : geometry.weight_gradient(input, grad),
      sum(widen(grad), other_axes(grad.rank(), {1}))};
  // An output padding of a whole stride or more leaves positions past the input's end.
  results[0] = slice(results[0], Dims(input.rank(), 0), input.dims(), Dims(input.rank(), 1));
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = wanted[i] != 0 ? convert(results[i], input.dtype()) : Value();
  }
  return results;
}

TORUS_LOWERINGS(ops) {
  ops.add("convolution convolution_overrideable", convolution)
      .convolution()
      .channels_last_like({0, 1});
  ops.add("convolution_backward", convolution_backward).convolution().channels_last_like({1, 2});
}

}  // namespace
}  // namespace torus::ops
