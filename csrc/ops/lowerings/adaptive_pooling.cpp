// Pooling whose windows are uneven, and unpooling.

#include <algorithm>

#include "ops/lowerings/images.h"

namespace torus::ops {
namespace {

/// For an adaptive pool: which pixels are in each bin, as [pixels, bins], and how many they are.
std::pair<Value, Value> bins_of(Builder& builder, int64_t pixels, int64_t bins) {
  const DType position = position_type((pixels + 1) * (bins + 1));
  const auto number = [&](int64_t n) { return builder.integer(position, n); };
  const Value pixel = builder.iota(position, {pixels, bins}, 0);
  const Value bin = builder.iota(position, {bins}, 0);
  const Value first = bin * number(pixels) / number(bins);
  const Value end = ((bin + 1) * number(pixels) + number(bins - 1)) / number(bins);
  return {(pixel >= first) & (pixel < end), end - first};
}

/// Resizes the last axes to `size`, one at a time: pooling, or with `backward` its transpose.
Value resample(Value input, const Dims& size, bool backward) {
  Value x = widen(input);
  for (int64_t i = 0; i < std::ssize(size); ++i) {
    const int64_t axis = x.rank() - std::ssize(size) + i;
    require(size[i] >= 0, "negative size");
    const auto [members, counts] = backward ? bins_of(x.builder(), size[i], x.dim(axis))
                                            : bins_of(x.builder(), x.dim(axis), size[i]);
    const auto averaged = [axis, divisors = convert(counts, x.dtype())](Value totals) {
      return totals / broadcast(divisors, totals.dims(), {axis});
    };
    if (backward) x = averaged(x);
    Dims dims = x.dims();
    dims.insert(dims.begin() + axis + 1, size[i]);
    // A mask and not a matrix product, so that a NaN stays within its own bins.
    const Value spread =
        broadcast(backward ? transpose(members, {1, 0}) : members, dims, {axis, axis + 1});
    x = sum(select(spread, broadcast(x, dims, other_axes(x.rank() + 1, {axis + 1})), 0), {axis});
    if (!backward) x = averaged(x);
  }
  return convert(x, input.dtype());
}

/// The largest of each window. For each axis, `taps` has the coordinates that its windows cover, as
/// [1 or planes, windows, taps].
Values max_over(Value x, const Values& taps) {
  const int64_t rank = std::ssize(taps);
  const Dims image = image_size(x, rank);
  const Value planes = as_planes(x, rank);
  Dims dims{planes.dim(0)};
  for (const int64_t axis : {1, 2}) {
    for (const Value& along : taps) dims.push_back(along.dim(axis));
  }
  const DType dtype = position_type(x.elements());
  Value pixels = x.builder().integer(dtype, 0);
  for (int64_t i = 0; i < rank; ++i) {
    pixels = pixels * x.builder().integer(dtype, image[i]) +
             broadcast(convert(taps[i], dtype), dims, {0, 1 + i, 1 + rank + i});
  }
  const Value values = gather(planes, {0, 1}, {x.builder().iota(dtype, dims, 0), pixels});
  const Values found =
      reduce({values, pixels}, {lowest(x.builder(), x.dtype()), highest(x.builder(), dtype)},
             axes_between(1 + rank, 1 + 2 * rank), pooled_better_of);
  const Dims result = joined(pick(x.dims(), axes_between(0, x.rank() - rank)),
                             pick(dims, axes_between(1, 1 + rank)));
  return {reshape(found[0], result), reshape(convert(found[1], DType::kI64), result)};
}

auto adaptive_max_pool(int64_t rank) {
  return [rank](Value x, const Dims& size) {
    const Dims image = image_size(x, rank);
    require(size.size() == image.size() && is_float(x.dtype()), "expected ", rank, " sizes");
    Values taps;
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t bins = std::max<int64_t>(size[i], 1);
      const DType dtype = position_type((image[i] + 1) * (bins + 1));
      const auto number = [&](int64_t n) { return x.builder().integer(dtype, n); };
      const int64_t widest = image[i] % bins == 0 ? image[i] / bins : image[i] / bins + 2;
      const Value bin = x.builder().iota(dtype, {1, size[i], widest}, 1);
      const Value first = bin * number(image[i]) / number(bins);
      const Value last = ((bin + 1) * number(image[i]) - 1) / number(bins);
      taps.push_back(min(first + x.builder().iota(dtype, bin.dims(), 2), last));
    }
    return max_over(x, taps);
  };
}

auto fractional_max_pool(int64_t rank) {
  return [rank](Value x, const Dims& kernel, const Dims& size, Value samples) {
    const Dims image = image_size(x, rank);
    const int64_t planes = as_planes(x, rank).dim(0);
    require_same_dtype({x, samples});
    require(kernel.size() == image.size() && size.size() == image.size() && samples.rank() == 3 &&
                samples.dim(1) == x.dim(-rank - 1) && samples.dim(2) == rank,
            "the samples do not match the input");
    samples = reshape(narrow(samples, 0, 0, planes / samples.dim(1)), {planes, rank, 1});
    Values taps;
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t slack = image[i] - kernel[i];
      require(kernel[i] > 0 && size[i] > 0 && size[i] - 1 <= slack - (rank == 3 ? 1 : 0),
              "the windows do not fit");
      // In two dimensions, the samples are for the width first.
      const Value sample = narrow(samples, 1, rank == 2 ? 1 - i : i, 1);
      const Value step = like(
          x, static_cast<double>(slack) / static_cast<double>(std::max<int64_t>(size[i] - 1, 1)));
      const Value window = x.builder().iota(DType::kI32, {1, size[i], kernel[i]}, 1);
      const Value start = convert((convert(window, x.dtype()) + sample) * step, DType::kI32) -
                          convert(sample * step, DType::kI32);
      const Value is_last = eq(window, static_cast<double>(size[i] - 1));
      taps.push_back(select(is_last, static_cast<double>(slack), start) + positions_in(window, 2));
    }
    return max_over(x, taps);
  };
}

Value max_unpool(Call& call, Value x, Value indices, const Dims& size, int64_t rank) {
  image_size(x, rank);
  require(std::ssize(size) == rank && indices.dtype() == DType::kI64 &&
              indices.dims() == x.dims() && std::ranges::min(size) >= 0,
          "the indices do not match the input");
  const Value planes = as_planes(x, rank);
  const Value pixels =
      checked_index(call, as_planes(indices, rank), product(size), false,
                    str("Found an invalid max index: {} (output volumes are of size ", size, ")"));
  const Value spread = scatter(full(call.builder, {x.dtype(), {planes.dim(0), product(size)}}, 0),
                               {0, 1}, coordinates_along(1, pixels), planes, replace);
  return reshape(spread, joined(pick(x.dims(), axes_between(0, x.rank() - rank)), size));
}

TORUS_LOWERINGS(ops) {
  for (const int64_t rank : {2, 3}) {
    Lowering& average =
        ops.add(str("_adaptive_avg_pool", rank, "d"), [rank](Value x, const Dims& size) {
          require(size.size() == image_size(x, rank).size(), "expected ", rank, " sizes");
          return resample(x, size, false);
        });
    Lowering& gradient =
        ops.add(str("_adaptive_avg_pool", rank, "d_backward"),
                [rank](Value grad, Value x) { return resample(grad, image_size(x, rank), true); });
    if (rank == 2) {
      average.channels_last_like({0});
      gradient.channels_last_like({1});
    }
    ops.add(str("adaptive_max_pool", rank, "d"), adaptive_max_pool(rank)).channels_last_like({0});
    ops.add(str("adaptive_max_pool", rank, "d_backward"),
            [rank](Value grad, Value x, Value indices) {
              return send_to_winners(grad, x, indices, rank);
            })
        .channels_last_like({1});
    ops.add(str("fractional_max_pool", rank, "d"), fractional_max_pool(rank));
    ops.add(str("fractional_max_pool", rank, "d_backward"),
            [rank](Value grad, Value x, const Dims& /*kernel*/, const Dims& /*size*/,
                   Value indices) { return send_to_winners(grad, x, indices, rank); });
  }
  ops.add("max_unpool2d", [](Call& call, Value x, Value indices,
                             const Dims& size) { return max_unpool(call, x, indices, size, 2); })
      .channels_last_like({0});
  ops.add("max_unpool3d", [](Call& call, Value x, Value indices, const Dims& size,
                             const Dims& stride, const Dims& padding) {
    require(stride.size() == 3 && padding.size() == 3 && std::ranges::min(stride) > 0,
            "bad stride or padding");
    return max_unpool(call, x, indices, size, 3);
  });
}

}  // namespace
}  // namespace torus::ops
