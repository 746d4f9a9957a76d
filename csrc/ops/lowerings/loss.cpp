// Loss functions and their gradients.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

// The values of ATen's `reduction` argument.
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;

Value reduced(Value losses, int64_t reduction, DType dtype) {
  if (reduction == kNone) return convert(losses, dtype);
  return convert(
      reduction == kMean ? mean(losses, all_axes(losses)) : sum(losses, all_axes(losses)), dtype);
}

/// The gradient of each element's loss.
Value unreduced(Value grad, Value losses_like, int64_t reduction) {
  const Value g = widen(grad);
  return reduction == kMean ? g / extent(losses_like, all_axes(losses_like), g.dtype()) : g;
}

// Classes are picked with a mask, since a TPU compares and sums far faster than it gathers.
struct Picks {
  Value chosen;   // In the shape of the scores.
  Value weights;  // The same, with 0 wherever nothing is chosen.
  int64_t axis;
};

Picks picks_of(Call& call, Value scores, Value target, Value weight, Value ignore_index) {
  const int64_t axis = scores.rank() == 1 ? 0 : 1;
  const Dims samples = other_axes(scores.rank(), {axis});
  const int64_t classes = scores.dim(axis);
  require_same_dtype({scores, weight});
  require(target.dtype() == DType::kI64 || target.dtype() == DType::kU8, "expected class indices");
  require(target.dims() == pick(scores.dims(), samples), "the target does not match the input");
  require(!weight || weight.dims() == Dims{classes}, "expected a weight for each class");

  target = convert(target, DType::kI64);
  const Value counted = ne(target, convert(ignore_index, DType::kI64));
  const Value label = checked_index(call, select(counted, target, 0), classes, false,
                                    "Target {} is out of bounds.");
  const Value chosen = eq(broadcast(select(counted, label, -1), scores.dims(), samples),
                          call.builder.iota(label.dtype(), scores.dims(), axis));
  const Value weights = weight ? broadcast(widen(weight), scores.dims(), {axis})
                               : call.builder.constant(compute_type(scores.dtype()), 1);
  return {chosen, select(chosen, weights, 0), axis};
}

Values nll_loss(Call& call, Value scores, Value target, Value weight, int64_t reduction,
                Value ignore_index) {
  const auto [chosen, weights, axis] = picks_of(call, scores, target, weight, ignore_index);
  const Value losses = sum(select(chosen, -widen(scores) * weights, 0), {axis});
  if (reduction == kNone && scores.rank() > 1)
    return {convert(losses, scores.dtype()), like(scores, 0)};
  const Value total_weight = sum(weights, all_axes(weights));
  const Value total = sum(losses, all_axes(losses));
  return {convert(reduction == kMean ? total / total_weight : total, scores.dtype()),
          convert(total_weight, scores.dtype())};
}

Value nll_loss_backward(Call& call, Value grad, Value scores, Value target, Value weight,
                        int64_t reduction, Value ignore_index, Value total_weight) {
  const auto [chosen, weights, axis] = picks_of(call, scores, target, weight, ignore_index);
  Value g = reduction == kMean ? widen(grad) / widen(total_weight) : widen(grad);
  if (g.rank() > 0) g = broadcast(g, scores.dims(), other_axes(scores.rank(), {axis}));
  return convert(select(chosen, -g * weights, 0), scores.dtype());
}

Value difference(Value x, Value target) {
  supported_if(x.dtype() == target.dtype());
  return widen(x) - widen(target);
}

Value smooth_l1(Value x, Value target, int64_t reduction, double beta) {
  require(beta >= 0, "beta must not be negative");
  const Value distance = abs(difference(x, target));
  return reduced(select(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta),
                 reduction, x.dtype());
}

Value smooth_l1_backward(Value grad, Value x, Value target, int64_t reduction, double beta) {
  const Value d = difference(x, target);
  const Value slope = select(d <= -beta, -1, select(d >= beta, 1, d / beta));
  return convert(slope * unreduced(grad, d, reduction), x.dtype());
}

Value binary_cross_entropy_with_logits(Value logits, Value target, Value weight,
                                       Value positive_weight, int64_t reduction) {
  for (const Value& other : {target, weight, positive_weight}) {
    supported_if(!other || other.dtype() == logits.dtype());
  }
  const Value x = widen(logits);
  const Value y = broadcast_to(widen(target), x.dims());
  Value log_sigmoid = min(x, 0) - log1p(exp(-abs(x)));
  if (positive_weight) log_sigmoid = log_sigmoid * ((widen(positive_weight) - 1) * y + 1);
  Value losses = (1 - y) * x - log_sigmoid;
  if (weight) losses = losses * widen(weight);
  return reduced(broadcast_to(losses, x.dims()), reduction, logits.dtype());
}

TORUS_LOWERINGS(ops) {
  ops.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  ops.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
  ops.add("mse_loss", [](Value x, Value target, int64_t reduction) {
    const Value d = difference(x, target);
    return reduced(d * d, reduction, x.dtype());
  });
  ops.add("mse_loss_backward", [](Value grad, Value x, Value target, int64_t reduction) {
    const Value d = difference(x, target);
    return convert(2 * d * unreduced(grad, x, reduction), x.dtype());
  });
  ops.add("smooth_l1_loss", smooth_l1);
  ops.add("smooth_l1_loss_backward", smooth_l1_backward);
  ops.add("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits);
}

}  // namespace
}  // namespace torus::ops
