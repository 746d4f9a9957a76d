// Loss functions and their gradients.

#include <algorithm>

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
  const Value g = convert(grad, compute_type(losses_like.dtype()));
  return reduction == kMean ? g / extent(losses_like, all_axes(losses_like), g.dtype()) : g;
}

// Classes are picked with a mask, since a TPU compares and sums far faster than it gathers.
struct Picks {
  Value chosen;   // In the shape of the scores.
  Value weights;  // The same, with 0 wherever nothing is chosen.
  int64_t axis;
};

Picks picks_of(Call& call, Value scores, Value target, Value weight, Value ignore_index,
               bool was_checked = false) {
  const int64_t axis = scores.rank() == 1 ? 0 : 1;
  const Dims samples = other_axes(scores.rank(), {axis});
  const int64_t classes = scores.dim(axis);
  require_same_dtype({scores, weight});
  require(target.dtype() == DType::kI64 || target.dtype() == DType::kU8, "expected class indices");
  require(target.dims() == pick(scores.dims(), samples), "the target does not match the input");
  require(!weight || weight.dims() == Dims{classes}, "expected a weight for each class");

  target = convert(target, DType::kI64);
  const Value counted = ne(target, convert(ignore_index, DType::kI64));
  const Value label = was_checked ? convert(target, position_type(classes))
                                  : checked_index(call, select(counted, target, 0), classes, false,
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
  // The forward pass has checked the labels. A second check would make the host wait for this one.
  const auto [chosen, weights, axis] =
      picks_of(call, scores, target, weight, ignore_index, /*was_checked=*/call.is_in_backward);
  Value g = reduction == kMean ? widen(grad) / widen(total_weight) : widen(grad);
  if (g.rank() > 0) g = broadcast(g, scores.dims(), other_axes(scores.rank(), {axis}));
  return convert(select(chosen, -g * weights, 0), scores.dtype());
}

DType loss_dtype(Value x, Value target) {
  if (!is_float(target.dtype()) || x.dtype() == target.dtype()) return x.dtype();
  if (x.rank() > 0 && target.rank() == 0) return x.dtype();
  return std::max({x.dtype(), target.dtype(), DType::kF32});
}

Value difference(Value x, Value target) {
  const DType dtype = compute_type(loss_dtype(x, target));
  return convert(widen(x), dtype) - convert(target, dtype);
}

Value smooth_l1(Value x, Value target, int64_t reduction, double beta) {
  require(beta >= 0, "beta must not be negative");
  const Value distance = abs(difference(x, target));
  return reduced(select(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta),
                 reduction, loss_dtype(x, target));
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

Value huber(Value x, Value target, int64_t reduction, double delta) {
  require(delta > 0, "delta must be positive");
  const Value distance = abs(difference(x, target));
  return reduced(
      select(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta)),
      reduction, loss_dtype(x, target));
}

Value huber_backward(Value grad, Value x, Value target, int64_t reduction, double delta) {
  const Value d = difference(x, target);
  return convert(min(max(d, -delta), delta) * unreduced(grad, d, reduction), x.dtype());
}

Value binary_cross_entropy(Call& call, Value input, Value target, Value weight, int64_t reduction) {
  require_same_dtype({input, target});
  const Value x = widen(input);
  const Value y = reshape(widen(target), x.dims());
  call.check(~((x >= 0) & (x <= 1)), ErrorKind::kRuntime,
             "all elements of input should be between 0 and 1");
  call.check(~((y >= 0) & (y <= 1)), ErrorKind::kRuntime,
             "all elements of target should be between 0 and 1");
  const Value losses = (y - 1) * max(log1p(-x), -100) - y * max(log(x), -100);
  return reduced(weight ? losses * broadcast_to(convert(weight, x.dtype()), x.dims()) : losses,
                 reduction, input.dtype());
}

Value binary_cross_entropy_backward(Value grad, Value input, Value target, Value weight,
                                    int64_t reduction) {
  const Value x = widen(input);
  const Value slope = (x - reshape(widen(target), x.dims())) / max((1 - x) * x, 1e-12);
  const Value g = slope * unreduced(grad, x, reduction);
  return convert(weight ? g * convert(weight, x.dtype()) : g, input.dtype());
}

/// Scores as [samples, classes].
Value score_rows(Value scores) {
  require(scores.rank() <= 2 && at_least_1d(scores).dim(-1) > 0, "expected a vector or a matrix");
  return reshape(widen(scores),
                 {scores.rank() == 2 ? scores.dim(0) : 1, at_least_1d(scores).dim(-1)});
}

/// How far each class falls short of the margin, and each sample's weight over its classes.
struct Shortfalls {
  Value chosen;
  Value amounts;
  Value weights;
};

Shortfalls shortfalls_of(Call& call, Value scores, Value target, double p, Value margin,
                         Value weight) {
  const Value x = score_rows(scores);
  require((p == 1 || p == 2) && target.dtype() == DType::kI64 && target.rank() <= 1 &&
              target.elements() == x.dim(0) &&
              (!weight || (weight.rank() <= 1 && weight.elements() == x.dim(1))),
          "the target does not match the input");
  const Value label = checked_index(call, reshape(target, {x.dim(0), 1}), x.dim(1), false,
                                    "target {} is out of range");
  const Value chosen = eq(label, positions_in(x, 1));
  const Value own = unsqueeze(sum(select(chosen, x, 0), {1}), 1);
  const Value weights = weight ? take(flatten(widen(weight)), 0, label) : like(x, 1);
  const Value shortfall = convert(margin, x.dtype()) - own + x;
  return {chosen, select(~chosen & (shortfall > 0), shortfall, 0),
          weights / extent(x, {1}, x.dtype())};
}

Value multi_margin(Call& call, Value scores, Value target, double p, Value margin, Value weight,
                   int64_t reduction) {
  const auto [chosen, amounts, weights] = shortfalls_of(call, scores, target, p, margin, weight);
  const Value losses = sum((p == 1 ? amounts : amounts * amounts) * weights, {1});
  return reduced(reshape(losses, target.dims()), reduction, scores.dtype());
}

Value multi_margin_backward(Call& call, Value grad, Value scores, Value target, double p,
                            Value margin, Value weight, int64_t reduction) {
  const auto [chosen, amounts, weights] = shortfalls_of(call, scores, target, p, margin, weight);
  const Value slopes = (p == 1 ? convert(amounts > 0, amounts.dtype()) : 2 * amounts) * weights;
  const Value own = unsqueeze(sum(slopes, {1}), 1);
  const Value g = unreduced(reshape(grad, {grad.elements(), 1}), own, reduction);
  return convert(reshape(select(chosen, -own, slopes) * g, scores.dims()), scores.dtype());
}

/// How often each class is listed before a sample's first negative label, as [samples, classes],
/// and how far each listed class falls short against each other one.
Values label_shortfalls(Call& call, Value scores, Value target) {
  const Value x = score_rows(scores);
  require(target.dtype() == DType::kI64 && at_least_1d(target).dims() == at_least_1d(scores).dims(),
          "the target does not match the input");
  const Value labels = reshape(target, x.dims());
  call.check((labels < -1) | (labels >= static_cast<double>(x.dim(1))), ErrorKind::kIndex,
             "target {} is out of range", labels);
  const Value listed = eq(scan(Prim::kAdd, convert(labels < 0, DType::kI32), 1), 0);
  const Value matches = unsqueeze(listed, 2) & eq(unsqueeze(convert(labels, DType::kI32), 2),
                                                  unsqueeze(positions_in(x, 1), 1));
  const Value counts = sum(convert(matches, x.dtype()), {1});
  const Value compared = (unsqueeze(counts, 2) > 0) & eq(unsqueeze(counts, 1), 0);
  return {counts, select(compared, max(1 - unsqueeze(x, 2) + unsqueeze(x, 1), 0), 0)};
}

Values multilabel_margin(Call& call, Value scores, Value target, int64_t reduction) {
  const Values found = label_shortfalls(call, scores, target);
  Value losses =
      sum(found[1] * unsqueeze(found[0], 2), {1, 2}) / extent(found[0], {1}, found[0].dtype());
  if (scores.rank() < 2) losses = reshape(losses, {});
  return {reduced(losses, reduction, scores.dtype()),
          reshape(convert(found[0] > 0, scores.dtype()), target.dims())};
}

Value multilabel_margin_backward(Call& call, Value grad, Value scores, Value target,
                                 int64_t reduction, Value /*is_target*/) {
  const Values found = label_shortfalls(call, scores, target);
  const Value pulls =
      select(found[1] > 0, unsqueeze(found[0], 2), 0) / extent(found[0], {1}, found[0].dtype());
  const Value g =
      unreduced(reshape(grad, {grad.elements(), 1}), narrow(found[0], 1, 0, 1), reduction);
  return convert(reshape((sum(pulls, {1}) - sum(pulls, {2})) * g, scores.dims()), scores.dtype());
}

TORUS_LOWERINGS(ops) {
  ops.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  ops.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
  ops.add("mse_loss", [](Value x, Value target, int64_t reduction) {
    const Value d = difference(x, target);
    return reduced(d * d, reduction, loss_dtype(x, target));
  });
  ops.add("mse_loss_backward", [](Value grad, Value x, Value target, int64_t reduction) {
    const Value d = difference(x, target);
    return convert(2 * d * unreduced(grad, d, reduction), x.dtype());
  });
  ops.add("smooth_l1_loss", smooth_l1);
  ops.add("smooth_l1_loss_backward", smooth_l1_backward);
  ops.add("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits);
  ops.add("huber_loss", huber);
  ops.add("huber_loss_backward", huber_backward);
  ops.add("binary_cross_entropy", binary_cross_entropy);
  ops.add("binary_cross_entropy_backward", binary_cross_entropy_backward);
  ops.add("multi_margin_loss", multi_margin);
  ops.add("multi_margin_loss_backward", multi_margin_backward);
  ops.add("multilabel_margin_loss_forward", multilabel_margin);
  ops.add("multilabel_margin_loss_backward", multilabel_margin_backward);
}

}  // namespace
}  // namespace torus::ops
