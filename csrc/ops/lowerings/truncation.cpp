// Top-k and top-p with `k` and `p` as data. Each finds its threshold a bit at a time, which takes
// 32 passes over the logits and no sort.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

constexpr double kSignBit = 2147483648.0;

/// Unsigned integers in the order of the floats.
Value ordered_bits(Value x) {
  const Value bits = bitcast(select(eq(x, 0), 0, x), DType::kU32);
  return select(bits >= kSignBit, ~bits, bits | kSignBit);
}

/// In each row that `applies` to, the highest keys, as few as have `target` of the weight.
Value is_among_highest(Value keys, Value weights, Value target, Value applies) {
  const Value is_needed = any(applies);
  const Value threshold = loop_while(
      {full(keys.builder(), {DType::kU32, {keys.dim(0)}}, 0), like(keys, kSignBit)},
      [&](Value /*round*/, const Values& state) { return is_needed & (state[1] > 0); },
      [&](Value /*round*/, const Values& state) {
        const Value trial = state[0] | state[1];
        const Value reached = sum(select(keys >= unsqueeze(trial, 1), weights, 0), {1});
        return Values{select(applies & (reached >= target), trial, state[0]), state[1] / 2};
      })[0];
  return keys >= unsqueeze(threshold, 1);
}

Value top_k_top_p(Value logits, Value k, Value p) {
  require(logits.dtype() == DType::kF32 && logits.rank() == 2 && logits.elements() > 0 &&
              k.dims() == Dims{logits.dim(0)} && p.dims() == k.dims(),
          "expected a matrix of float32, and a k and a p for each row");
  const Value keys = ordered_bits(logits);
  const Value ones = full(logits.builder(), {DType::kI32, logits.dims()}, 1);
  const Value count = convert(min(k, extent(logits, {1}, k.dtype())), DType::kI32);
  logits = select(is_among_highest(keys, ones, count, count > 0), logits, -kInfinity);

  const Value weights = exp(logits - unsqueeze(reduce(Prim::kMaximum, logits, {1}), 1));
  p = convert(p, DType::kF32);
  // The likeliest has a weight of 1, and stays however small `p` is.
  const Value share = max(p * sum(weights, {1}), 1);
  return select(is_among_highest(keys, weights, share, p < 1), logits, -kInfinity);
}

TORUS_LOWERINGS(ops) { ops.add("torus::top_k_top_p", top_k_top_p); }

}  // namespace
}  // namespace torus::ops
