// Max and average pooling with a sliding window, with their gradients.

#include <algorithm>

#include "ops/lowerings/images.h"

namespace torus::ops {
namespace {

Window pooling_window(const Dims& image, const Dims& kernel, const Dims& stride,
                      const Dims& padding, const Dims& dilation, bool ceil_mode) {
  const int64_t rank = std::ssize(image);
  Window window{.sizes = per_axis(kernel, rank),
                .strides = per_axis(stride.empty() ? kernel : stride, rank),
                .low = per_axis(padding, rank),
                .high = per_axis(padding, rank),
                .dilations = per_axis(dilation, rank)};
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t low = window.low[i];
    const int64_t step = window.strides[i];
    require(step > 0 && low >= 0 && low <= window.sizes[i] / 2, "bad stride or padding");
    if (!ceil_mode) continue;
    // One more window may hang over the end, provided that it starts inside the image.
    const int64_t span = (window.sizes[i] - 1) * window.dilations[i] + 1;
    const int64_t slack = image[i] + 2 * low - span;
    const int64_t overhang = ((-slack) % step + step) % step;
    if (slack + overhang < image[i] + low) window.high[i] += overhang;
  }
  return window;
}

auto max_pool(int64_t rank) {
  return [rank](Value x, const Dims& kernel, const Dims& stride, const Dims& padding,
                const Dims& dilation, bool ceil_mode) {
    Builder& builder = x.builder();
    require(x.dtype() != DType::kBool, "booleans cannot be pooled");
    const Dims image = image_size(x, rank);
    const DType dtype = position_type(product(image));
    const Value positions =
        broadcast_to(reshape(builder.iota(dtype, {product(image)}, 0), image), x.dims());
    const Values found = reduce_window(
        {x, positions}, {lowest(builder, x.dtype()), highest(builder, dtype)},
        pooling_window(image, kernel, stride, padding, dilation, ceil_mode), pooled_better_of);
    return Values{found[0], convert(found[1], DType::kI64)};
  };
}

/// Spreads each window's value over the place of one of its taps in the image.
Value place_at_tap(Value pooled, const Window& window, const Dims& tap, const Dims& image) {
  Dims low(pooled.rank() - std::ssize(image), 0);
  Dims high = low;
  Dims between = low;
  for (size_t i = 0; i < image.size(); ++i) {
    const int64_t count = pooled.dim(std::ssize(low));
    low.push_back(tap[i] * window.dilations[i] - window.low[i]);
    high.push_back(image[i] - low.back() - (count - 1) * window.strides[i] - 1);
    between.push_back(window.strides[i] - 1);
  }
  return pad(pooled, like(pooled, 0), low, high, between);
}

/// The `number`th position in an array of `sizes`.
Dims position_at(int64_t number, const Dims& sizes) {
  Dims position(sizes.size());
  for (size_t i = sizes.size(); i-- > 0; number /= sizes[i]) position[i] = number % sizes[i];
  return position;
}

/// An image from its phases, in order. A phase has the pixels that lie a whole stride apart.
Value interleaved(Values phases, const Dims& strides) {
  int64_t axis = phases[0].rank();
  for (size_t i = strides.size(); i-- > 0;) {
    Dims dims = phases[0].dims();
    dims[--axis] *= strides[i];
    Values merged;
    for (auto first = phases.begin(); first != phases.end(); first += strides[i]) {
      Values parts(first, first + strides[i]);
      for (Value& part : parts) part = unsqueeze(part, axis + 1);
      merged.push_back(reshape(concatenate(parts, axis + 1), dims));
    }
    phases = std::move(merged);
  }
  return phases[0];
}

// A tap of the windows meets only one phase, so its share is no larger than the pooled image.
Value shares_by_phase(Value grad, Value indices, const Window& window, const Dims& dims) {
  Builder& builder = grad.builder();
  const size_t first = dims.size() - window.sizes.size();
  const auto number = [&](int64_t n) { return builder.integer(indices.dtype(), n); };
  const Dims pooled(grad.dims().begin() + static_cast<ptrdiff_t>(first), grad.dims().end());
  Dims of_phase = dims;
  for (size_t i = 0; i < pooled.size(); ++i) {
    of_phase[first + i] = (dims[first + i] + window.strides[i] - 1) / window.strides[i];
  }

  Values phases(product(window.strides), full(builder, {grad.dtype(), of_phase}, 0));
  for (int64_t nth = 0; nth < product(window.sizes); ++nth) {
    const Dims tap = position_at(nth, window.sizes);
    Value pixel = number(0);
    int64_t phase = 0;
    Dims low(first, 0);
    Dims high(first, 0);
    for (size_t i = 0; i < pooled.size(); ++i) {
      const int64_t stride = window.strides[i];
      const int64_t offset = tap[i] * window.dilations[i] - window.low[i];
      const int64_t rest = (offset % stride + stride) % stride;
      const Value place = builder.iota(indices.dtype(), pooled, static_cast<int64_t>(i));
      pixel = pixel * number(dims[first + i]) + place * number(stride) + number(offset);
      phase = phase * stride + rest;
      low.push_back((offset - rest) / stride);
      high.push_back(of_phase[first + i] - pooled[i] - low.back());
    }
    const Value share = select(eq(indices, pixel), grad, 0);
    phases[phase] = phases[phase] + pad(share, like(grad, 0), low, high);
  }
  return slice(interleaved(phases, window.strides), Dims(dims.size(), 0), dims,
               Dims(dims.size(), 1));
}

auto max_pool_backward(int64_t rank) {
  return [rank](Value grad, Value x, const Dims& kernel, const Dims& stride, const Dims& padding,
                const Dims& dilation, bool ceil_mode, Value indices) {
    // Up to this many taps, a sum of shifted copies is used: a TPU scatters one element at a time.
    constexpr int64_t kMaxTaps = 27;
    const Dims image = image_size(x, rank);
    const Window window = pooling_window(image, kernel, stride, padding, dilation, ceil_mode);
    if (x.elements() == 0) return x;
    indices = convert(indices, position_type(x.elements()));
    if (std::max(product(window.sizes), product(window.strides)) > kMaxTaps) {
      return send_to_winners(grad, x, indices, rank);
    }
    return convert(shares_by_phase(widen(grad), indices, window, x.dims()), x.dtype());
  };
}

/// What each window's sum is divided by.
Value divisors(Builder& builder, DType dtype, const Dims& image, Window window, const Dims& padding,
               bool count_padding, optional<int64_t> fixed) {
  require(fixed != 0, "the divisor must not be zero");
  if (fixed) return builder.integer(dtype, *fixed);
  Value counted = full(builder, {dtype, image}, 1);
  if (count_padding) {
    const Dims edges = per_axis(padding, std::ssize(image));
    counted = pad(counted, like(counted, 1), edges, edges);
    for (size_t i = 0; i < image.size(); ++i) {
      window.low[i] -= edges[i];
      window.high[i] -= edges[i];
    }
  }
  return reduce_window(Prim::kAdd, counted, window);
}

auto average_pool(int64_t rank) {
  return [rank](Value x, const Dims& kernel, const Dims& stride, const Dims& padding,
                bool ceil_mode, bool count_padding, optional<int64_t> divisor) {
    const Dims image = image_size(x, rank);
    const Window window = pooling_window(image, kernel, stride, padding, {1}, ceil_mode);
    const Value sums = reduce_window(Prim::kAdd, x.dtype() == DType::kI64 ? x : widen(x), window);
    return convert(
        sums / divisors(x.builder(), sums.dtype(), image, window, padding, count_padding, divisor),
        x.dtype());
  };
}

auto average_pool_backward(int64_t rank) {
  return [rank](Value grad, Value x, const Dims& kernel, const Dims& stride, const Dims& padding,
                bool ceil_mode, bool count_padding, optional<int64_t> divisor) {
    const Dims image = image_size(x, rank);
    const Window window = pooling_window(image, kernel, stride, padding, {1}, ceil_mode);
    const Value g = widen(grad);
    const Value shares =
        g / divisors(x.builder(), g.dtype(), image, window, padding, count_padding, divisor);

    // Each pixel sums the shares of the windows that begin within a kernel's length before it.
    Dims last_tap = window.sizes;
    Dims extended = image;
    for (int64_t i = 0; i < rank; ++i) extended[i] += --last_tap[i];
    const Dims none(rank, 0);
    const Window gathering{
        .sizes = window.sizes, .strides = Dims(rank, 1), .low = none, .high = none};
    return convert(
        reduce_window(Prim::kAdd, place_at_tap(shares, window, last_tap, extended), gathering),
        x.dtype());
  };
}

TORUS_LOWERINGS(ops) {
  for (const int64_t rank : {2, 3}) {
    ops.add(str("max_pool", rank, "d_with_indices"), max_pool(rank)).channels_last_like({0});
    ops.add(str("max_pool", rank, "d_with_indices_backward"), max_pool_backward(rank))
        .channels_last_like({1});
    ops.add(str("avg_pool", rank, "d"), average_pool(rank)).channels_last_like({0});
    ops.add(str("avg_pool", rank, "d_backward"), average_pool_backward(rank))
        .channels_last_like({1});
  }
}

}  // namespace
}  // namespace torus::ops
