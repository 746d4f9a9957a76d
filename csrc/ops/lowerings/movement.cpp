// Ops that copy, fill, join or rearrange elements.

#include <algorithm>
#include <cmath>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value copy(Value self, Value source) {
  // Whether this cast saturates or gives NaN depends on the version of PyTorch.
  supported_if(self.dtype() != DType::kF8E4M3 || source.dtype() == DType::kF8E4M3 ||
               source.node().prim == Prim::kScalar);

  return broadcast_to(convert(source, self.dtype()), self.dims());
}

Value fill(Value self, Value filler) {
  require(filler.rank() == 0, "the value must be a scalar");
  return broadcast_to(convert_checked(filler, self.dtype()), self.dims());
}

Value arange(Call& call, Number start, Number end, Number step, optional<DType> requested) {
  const bool integral = start.integral && end.integral && step.integral;
  const DType dtype = requested.value_or(integral ? DType::kI64 : call.default_float);
  require(std::isfinite(start.real) && std::isfinite(end.real) && step.real != 0 &&
              (step.real > 0 ? end.real >= start.real : end.real <= start.real),
          "the bounds do not agree with the step");
  supported_if(is_float(dtype) || (is_signed(dtype) || dtype == DType::kU8) == integral);
  require(dtype != DType::kBool && std::abs((end.real - start.real) / step.real) < 0x1p62,
          "bad range");
  Builder& builder = call.builder;

  if (integral) {
    const int64_t count =
        (end.integer - start.integer + step.integer - (step.integer > 0 ? 1 : -1)) / step.integer;
    const bool small =
        std::max({std::abs(start.real), std::abs(end.real), std::abs(step.real)}) < 0x1p30;
    const DType wide = small ? DType::kI32 : DType::kI64;
    return convert(builder.iota(wide, {count}, 0) * builder.integer(wide, step.integer) +
                       builder.integer(wide, start.integer),
                   dtype);
  }
  const auto count = static_cast<int64_t>(std::ceil((end.real - start.real) / step.real));
  const Value i = builder.iota(compute_type(dtype), {count}, 0);
  if (dtype == DType::kF64) return start.real + i * step.real;
  // The CPU computes in double. Splitting both numbers keeps that accuracy where they cancel.
  const auto coarse = [](double x) {
    int exponent = 0;
    return std::ldexp(std::trunc(std::ldexp(std::frexp(x, &exponent), 8)), exponent - 8);
  };
  const double first = coarse(start.real);
  const double stride = coarse(step.real);
  return convert((first + i * stride) + ((start.real - first) + i * (step.real - stride)), dtype);
}

Value cat(Values parts, int64_t dim) {
  require(!parts.empty(), "expected at least one tensor");
  const Value first = parts[0];
  // A vector with no elements may stand beside tensors of any shape.
  std::erase_if(parts, [](Value part) { return part.dims() == Dims{0}; });
  if (parts.empty()) return first;
  require(parts[0].rank() > 0, "0-d tensors cannot be concatenated");
  return concatenate(parts, axis_of(parts[0], dim));
}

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
  return pad(x, convert_checked(filler, x.dtype()), low, high);
}

auto triangle(bool upper) {
  return [upper](Value x, Value diagonal) {
    require(x.rank() >= 2, "expected a matrix");
    Builder& builder = x.builder();
    const Dims matrix{x.dim(-2), x.dim(-1)};
    const Value above = builder.iota(DType::kI32, matrix, 1) - builder.iota(DType::kI32, matrix, 0);
    const Value limit =
        derive(diagonal, DType::kI32, [](double k) { return std::clamp(k, -0x1p31, 0x1p31 - 1); });
    return select(upper ? above >= limit : above <= limit, x, 0);
  };
}

Value repeat(Value x, const Dims& repeats) {
  require(std::ssize(repeats) >= x.rank(), "too few repeats");
  const Dims own = joined(Dims(std::ssize(repeats) - x.rank(), 1), x.dims());
  Dims tiled;
  Dims axes;
  Dims result;
  for (int64_t i = 0; i < std::ssize(own); ++i) {
    tiled.insert(tiled.end(), {repeats[i], own[i]});
    axes.push_back(2 * i + 1);
    result.push_back(repeats[i] * own[i]);
  }
  return reshape(broadcast(reshape(x, own), tiled, axes), result);
}

Value rolled(Value x, int64_t axis, int64_t shift) {
  const int64_t size = x.dim(axis);
  const int64_t kept = size - (shift % size + size) % size;
  return concatenate({narrow(x, axis, kept, size - kept), narrow(x, axis, 0, kept)}, axis);
}

Value roll(Value x, const Dims& shifts, const Dims& dims) {
  require(!shifts.empty() && shifts.size() == std::max<size_t>(dims.size(), 1),
          "one shift for each dimension");
  if (x.elements() == 0) return x;
  if (dims.empty()) return reshape(rolled(flatten(x), 0, shifts[0]), x.dims());
  for (size_t i = 0; i < dims.size(); ++i) x = rolled(x, axis_of(x, dims[i]), shifts[i]);
  return x;
}

TORUS_LOWERINGS(ops) {
  ops.add("copy_", copy).complex().wrapped();
  ops.add("fill_.Scalar fill_.Tensor", fill).complex().overlapping();
  ops.add("arange.start_step", arange).typed_by_out();
  ops.add("cat", cat).complex().casting_out().laid_out(Layout::kChannelsLastIfAll).wrapped();
  ops.add("constant_pad_nd", constant_pad).complex().channels_last_like({0});
  ops.add("tril", triangle(false)).complex();
  ops.add("triu", triangle(true)).complex();
  ops.add("repeat", repeat).complex();
  ops.add("roll", roll).complex();
  ops.add("flip",
          [](Value x, const Dims& dims) { return dims.empty() ? x : reverse(x, axes_of(x, dims)); })
      .complex()
      .laid_out(Layout::kLikeInput);
}

}  // namespace
}  // namespace torus::ops
