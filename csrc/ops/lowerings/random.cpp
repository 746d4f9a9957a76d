// Random numbers. The seed, the offset and every parameter of a distribution are run-time data.

#include <cmath>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

double probability(double p) {
  require(p >= 0 && p <= 1, "expected a probability between 0 and 1, but got ", p);
  return p;
}

Value shifted_right(Value x, double bits) { return binary(Prim::kShiftRight, x, bits); }

Value wide_bits(Call& call, const Dims& dims) {
  const Value high = convert(call.random_bits(dims), DType::kU64);
  return binary(Prim::kShiftLeft, high, 32) | convert(call.random_bits(dims), DType::kU64);
}

/// Uniform in [0, 1), in the compute type of `dtype`, and still below 1 when rounded to `dtype`.
Value unit_uniform(Call& call, const Dims& dims, DType dtype) {
  require(is_float(dtype) && size_of(dtype) > 1, "expected a floating-point tensor");
  if (dtype == DType::kF64)
    return convert(shifted_right(wide_bits(call, dims), 11), dtype) * 0x1p-53;
  int digits = 24;
  if (dtype != DType::kF32) digits = dtype == DType::kF16 ? 11 : 8;
  return convert(shifted_right(call.random_bits(dims), 32 - digits), DType::kF32) *
         std::ldexp(1, -digits);
}

/// The same at full precision, whatever `x` will round it to.
Value uniform_for(Call& call, Value x) { return unit_uniform(call, x.dims(), widen(x).dtype()); }

Value uniform(Call& call, Value self, Value from, Value to) {
  const Value u = unit_uniform(call, self.dims(), self.dtype());
  const Value low = convert_checked(from, u.dtype());
  const Value high = convert_checked(to, u.dtype());
  call.check(low > high, ErrorKind::kRuntime, "uniform_ expects from <= to");
  // Rounding can reach the upper end, which is excluded.
  const Value x = convert(low + u * (high - low), self.dtype());
  return select(eq(x, convert(to, self.dtype())), convert(from, self.dtype()), x);
}

Value standard_exponential(Call& call, Value x) {
  // The draw is moved off 0, so that the result is positive and can be divided by.
  const Value u = uniform_for(call, x);
  return -log1p(-max(u, u.dtype() == DType::kF64 ? 0x1p-54 : 0x1p-25));
}

Value normal(Call& call, Value self, Value mean, Value deviation) {
  const Value radius = sqrt(2 * standard_exponential(call, self));
  const Value z = radius * unary(Prim::kCos, 2 * std::numbers::pi * uniform_for(call, self));
  const Value scale = derive(deviation, z.dtype(), [](double value) {
    require(value >= 0, "normal expects std >= 0.0, but found std ", value);
    return value;
  });
  return convert(convert(mean, z.dtype()) + z * scale, self.dtype());
}

Value exponential(Call& call, Value self, Value rate) {
  const Value draw = standard_exponential(call, self);
  const Value scale = derive(rate, draw.dtype(), [](double value) {
    require(value > 0, "exponential_ expects lambda > 0.0, but found lambda=", value);
    return 1 / value;
  });
  return convert(draw * scale, self.dtype());
}

Value coin(Call& call, const Dims& dims, Value chance) {
  return unit_uniform(call, dims, DType::kF32) < broadcast_to(chance, dims);
}

Value bernoulli_of_tensor(Call& call, Value self, Value p) {
  require(is_float(p.dtype()), "expected probabilities");
  p = convert(p, DType::kF32);
  call.check(~((p >= 0) & (p <= 1)), ErrorKind::kRuntime, "bernoulli expects all of p in [0, 1]");
  return convert(coin(call, self.dims(), p), self.dtype());
}

Values dropout(Call& call, Value x, Value p, optional<bool> train) {
  if (!train.value_or(true)) return {x, full(call.builder, {DType::kBool, x.dims()}, 1)};
  const Value wide = widen(x);
  const Value kept = coin(
      call, x.dims(), derive(p, DType::kF32, [](double drop) { return 1 - probability(drop); }));
  const Value scale =
      derive(p, wide.dtype(), [](double drop) { return drop == 1 ? 0 : 1 / (1 - drop); });
  return {convert(wide * convert(kept, wide.dtype()) * scale, x.dtype()), kept};
}

Value dropout_backward(Value grad, Value kept, Value scale) {
  const Value g = widen(grad);
  return convert(g * convert(kept, g.dtype()) * convert(scale, g.dtype()), grad.dtype());
}

/// The aten layer has checked the bounds, and has made `to` present.
Value integers(Call& call, Value self, Value from, Value to) {
  // With 64 bits to each draw, the bias of the remainder is below 2^-32 for any range up to 2^32.
  const Value low = convert(from, DType::kU64);
  const Value draw = low + wide_bits(call, self.dims()) % (convert(to, DType::kU64) - low);
  return convert(convert(draw, DType::kI64), self.dtype());
}

Value permutation(Call& call, int64_t count, optional<DType> dtype) {
  supported_if(dtype.value_or(DType::kI64) == DType::kI64 || dtype == DType::kI32);
  const Value positions = call.builder.iota(position_type(count), {count}, 0);
  const Values shuffled = sort({wide_bits(call, {count}), positions}, 0,
                               [](const Values& pairs) { return Values{pairs[0] < pairs[1]}; });
  return convert(shuffled[1], dtype.value_or(DType::kI64));
}

Value multinomial(Call& call, Value weights, int64_t samples, bool replacement) {
  require((weights.rank() == 1 || weights.rank() == 2) && samples > 0 && weights.dim(-1) > 0 &&
              (replacement || samples <= weights.dim(-1)),
          "cannot draw ", samples, " samples");
  const int64_t last = weights.rank() - 1;
  const Value w = widen(weights);
  call.check(~((w >= 0) & (w < kInfinity)), ErrorKind::kRuntime,
             "probability tensor contains either `inf`, `nan` or element < 0");
  call.check(eq(sum(w, {last}), 0), ErrorKind::kRuntime,
             "invalid multinomial distribution (sum of probabilities <= 0)");
  const DType position = position_type(w.dim(last));

  if (replacement && samples > 1) {
    // Each sample is the last class with weight whose share of the total begins at or below it.
    const Value ends = scan(Prim::kAdd, w, last);
    Dims drawn = w.dims();
    drawn[last] = samples;
    const Value points =
        unit_uniform(call, drawn, w.dtype()) * narrow(ends, last, w.dim(last) - 1, 1);
    const Dims pairs = joined(drawn, {w.dim(last)});
    const auto by_class = [&](Value x) {
      return broadcast(x, pairs, other_axes(last + 2, {last}));
    };
    Dims one_later(w.rank(), 0);
    Dims one_fewer(w.rank(), 0);
    one_later[last] = 1;
    one_fewer[last] = -1;
    const Value begins = pad(ends, like(ends, 0), one_later, one_fewer);
    const Value eligible =
        by_class(w > 0) & (by_class(begins) <= broadcast(points, pairs, all_axes(w)));
    const Value classes = select(eligible, call.builder.iota(position, pairs, last + 1), 0);
    return convert(reduce(Prim::kMaximum, classes, {last + 1}), DType::kI64);
  }

  // In a race of exponential clocks, each class wins in proportion to its weight.
  const Values race{w / standard_exponential(call, w), call.builder.iota(position, w.dims(), last)};
  if (samples == 1) {
    const Values winner =
        reduce(race, {lowest(call.builder, w.dtype()), highest(call.builder, position)}, {last},
               [](const Values& pairs) { return better_of(pairs, true); });
    return convert(keep_axes(winner[1], w, {last}), DType::kI64);
  }
  const Values ranking =
      sort(race, last, [](const Values& pairs) { return Values{pairs[0] > pairs[1]}; });
  return convert(narrow(ranking[1], last, 0, samples), DType::kI64);
}

TORUS_LOWERINGS(ops) {
  ops.add("uniform_", uniform);
  ops.add("normal_", normal);
  ops.add("exponential_", exponential);
  ops.add("bernoulli_.float", [](Call& call, Value self, Value p) {
    return convert(coin(call, self.dims(), derive(p, DType::kF32, probability)), self.dtype());
  });
  ops.add("bernoulli_.Tensor", bernoulli_of_tensor);
  ops.add("random_.from", integers).wrapped();
  ops.add("randperm.generator", permutation).typed_by_out();
  ops.add("multinomial", multinomial);
  ops.add("native_dropout", dropout).laid_out(Layout::kLikeInput);
  ops.add("native_dropout_backward", dropout_backward).laid_out(Layout::kLikeInput);
}

}  // namespace
}  // namespace torus::ops
