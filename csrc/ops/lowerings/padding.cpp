// Padding with a constant, a reflection or copies of the edge.

#include <algorithm>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value constant_pad(Value x, const Dims& padding, Value filler) {
  require(padding.size() % 2 == 0 && std::ssize(padding) <= 2 * x.rank(), "bad padding");
  Dims low(x.rank(), 0);
  Dims high(x.rank(), 0);
  for (int64_t i = 0; 2 * i < std::ssize(padding); ++i) {
    const int64_t axis = x.rank() - 1 - i;
    low[axis] = padding[2 * i];
    high[axis] = padding[2 * i + 1];
    require(x.dim(axis) + std::min<int64_t>(low[axis], 0) + std::min<int64_t>(high[axis], 0) >= 0,
            "the padding removes more than there is");
  }
  return pad(x, convert(filler, x.dtype()), low, high);
}

/// One axis's padding. Where it is negative, the axis is padded first and cropped afterwards.
struct Margins {
  Margins(Value x, const Dims& padding, int64_t pair)
      : axis(x.rank() - 1 - pair),
        size(x.dim(axis)),
        low(std::max<int64_t>(padding[2 * pair], 0)),
        high(std::max<int64_t>(padding[2 * pair + 1], 0)),
        cropped_low(low - padding[2 * pair]),
        cropped_high(high - padding[2 * pair + 1]) {}

  int64_t axis, size, low, high, cropped_low, cropped_high;
};

void require_paddable(Value x, const Dims& padding, int64_t rank) {
  require(std::ssize(padding) == 2 * rank && (x.rank() == rank + 1 || x.rank() == rank + 2) &&
              product(pick(x.dims(), axes_between(x.rank() - rank - 1, x.rank()))) > 0 &&
              x.dtype() != DType::kBool,
          "only the batch may be empty");
}

auto pad_from_inside(int64_t rank, bool reflect) {
  return [=](Value x, const Dims& padding) {
    require_paddable(x, padding, rank);
    for (int64_t pair = 0; pair < rank; ++pair) {
      const auto [axis, size, low, high, cropped_low, cropped_high] = Margins(x, padding, pair);
      const auto margin = [&](int64_t width, int64_t mirrored, int64_t edge) {
        if (reflect) return reverse(narrow(x, axis, mirrored, width), {axis});
        Dims dims = x.dims();
        dims[axis] = width;
        return broadcast_to(narrow(x, axis, edge, 1), dims);
      };
      x = concatenate({margin(low, 1, 0), x, margin(high, size - 1 - high, size - 1)}, axis);
      x = pad_axis(x, axis, -cropped_low, -cropped_high);
      require(x.dim(axis) > 0, "nothing is left");
    }
    return x;
  };
}

auto pad_from_inside_backward(int64_t rank, bool reflect) {
  return [=](Value grad, Value x, const Dims& padding) {
    require_paddable(x, padding, rank);
    Value g = widen(grad);
    for (int64_t pair = 0; pair < rank; ++pair) {
      const auto [axis, size, low, high, cropped_low, cropped_high] = Margins(x, padding, pair);
      g = pad_axis(g, axis, cropped_low, cropped_high);
      require(g.dim(axis) == low + size + high, "the gradient has the wrong shape");
      const auto returned = [&](Value margin, int64_t mirrored, int64_t edge) {
        const Value part = reflect ? reverse(margin, {axis}) : unsqueeze(sum(margin, {axis}), axis);
        const int64_t start = reflect ? mirrored : edge;
        return pad_axis(part, axis, start, size - start - part.dim(axis));
      };
      g = narrow(g, axis, low, size) + returned(narrow(g, axis, 0, low), 1, 0) +
          returned(narrow(g, axis, low + size, high), size - 1 - high, size - 1);
    }
    return convert(g, x.dtype());
  };
}

TORUS_LOWERINGS(ops) {
  ops.add("constant_pad_nd", constant_pad).complex().channels_last_like({0});
  for (const int64_t rank : {1, 2, 3}) {
    for (const bool reflect : {true, false}) {
      const std::string name = str(reflect ? "reflection" : "replication", "_pad", rank, "d");
      Lowering& forward = ops.add(name, pad_from_inside(rank, reflect)).complex();
      Lowering& backward =
          ops.add(name + "_backward", pad_from_inside_backward(rank, reflect)).complex();
      if (rank == 1) continue;
      forward.channels_last_like({0});
      backward.channels_last_like({1});
    }
  }
}

}  // namespace
}  // namespace torus::ops
