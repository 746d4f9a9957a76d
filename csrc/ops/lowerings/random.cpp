// Uniform draws, coins and choices. The seed, the offset and every parameter of a distribution are
// run-time data.

#include "ops/lowerings/draws.h"

namespace torus::ops {
namespace {

double probability(double p) {
  require(p >= 0 && p <= 1, "expected a probability between 0 and 1, but got ", p);
  return p;
}

Value uniform(Call& call, Value self, Value from, Value to) {
  if (is_complex(self.dtype())) {
    const Value first = uniform(call, real(self), from, to);
    return complex(first, uniform(call, imag(self), from, to));
  }
  const Value u = unit_uniform(call, self.dims(), self.dtype());
  const Value low = convert(from, u.dtype());
  const Value high = convert(to, u.dtype());
  // Rounding can reach the upper end, which is excluded.
  const Value x = convert(low + u * (high - low), self.dtype());
  return select(eq(x, convert(to, self.dtype())), convert(from, self.dtype()), x);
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

Value dropout_backward(Call& call, Value grad, Value kept, Value scale) {
  if (!is_inexact(grad.dtype())) grad = convert(grad, call.default_float);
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
  supported_if(dtype.value_or(DType::kI64) == DType::kI64 || dtype == DType::kI32 || count <= 128);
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
             "invalid multinomial distribution: probability tensor contains either `inf`, `nan` or "
             "element < 0");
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
  const Values race{w / standard_exponential(call, w.type()),
                    call.builder.iota(position, w.dims(), last)};
  if (samples == 1) {
    return convert(unsqueeze(best_along(race[0], last, true)[1], last), DType::kI64);
  }
  const Values ranking =
      sort(race, last, [](const Values& pairs) { return Values{pairs[0] > pairs[1]}; });
  return convert(narrow(ranking[1], last, 0, samples), DType::kI64);
}

Value random_leaky_relu(Call& call, Value x, Value noise, Value lower, Value upper, bool training) {
  const Value wide = widen(x);
  const Value low = convert(lower, wide.dtype());
  const Value high = convert(upper, wide.dtype());
  if (!training) return convert(select(wide > 0, wide, wide * ((low + high) / 2)), x.dtype());
  const Value slopes =
      select(wide <= 0, low + unit_uniform(call, x.dims(), wide.dtype()) * (high - low), 1);
  call.overwrite(noise, slopes);
  return convert(wide * widen(convert(slopes, x.dtype())), x.dtype());
}

TORUS_LOWERINGS(ops) {
  ops.add("uniform_", uniform).complex().wrapped();
  ops.add("rrelu_with_noise", random_leaky_relu);
  ops.add("bernoulli_.float", [](Call& call, Value self, Value p) {
    return convert(coin(call, self.dims(), derive(p, DType::kF32, probability)), self.dtype());
  });
  ops.add("bernoulli_.Tensor", bernoulli_of_tensor);
  ops.add("bernoulli", [](Call& call, Value p) { return bernoulli_of_tensor(call, p, p); })
      .casting_out();
  ops.add("random_.from", integers).wrapped();
  ops.add("randperm.generator", permutation).typed_by_out();
  ops.add("multinomial", multinomial);
  ops.add("native_dropout", dropout).laid_out(Layout::kLikeInput);
  ops.add("native_dropout_backward", dropout_backward).laid_out(Layout::kLikeInput);
}

}  // namespace
}  // namespace torus::ops
