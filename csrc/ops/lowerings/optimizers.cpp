// The fused optimizers and the gradient scaler. Each call here has lists of one tensor.

#include <cmath>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

/// One parameter's update, which is dropped if the scaler has found an infinity.
class Update {
 public:
  Update(Call& call, Value parameter, Value gradient, Value scale, Value found_infinity,
         bool maximize)
      : call_(call), weights_(widen(parameter)), gradient_(widen(gradient)) {
    require(parameter.dims() == gradient.dims(), "the gradient does not match its parameter");
    if (found_infinity) skipped_ = eq(number(found_infinity), 1);
    if (scale) {
      gradient_ = gradient_ / number(scale);
      set(gradient, gradient_);
    }
    if (maximize) gradient_ = -gradient_;
  }

  Value weights() const { return weights_; }
  Value gradient() const { return gradient_; }
  Value number(Value x) const { return convert(reshape(x, {}), weights_.dtype()); }
  Value derived(Value x, double (*function)(double)) const {
    return derive(x, weights_.dtype(), function);
  }

  /// With no decay, an infinite weight must not make the gradient NaN.
  Value decayed_gradient(Value decay) const {
    return select(eq(number(decay), 0), gradient_, gradient_ + number(decay) * weights_);
  }

  Value set(Value state, Value next) const {
    const Value rounded = convert(next, state.dtype());
    call_.overwrite(state, skipped_ ? select(skipped_, state, rounded) : rounded);
    return next;
  }

 private:
  Call& call_;
  Value weights_;
  Value gradient_;
  Value skipped_;
};

double complement(double x) { return 1 - x; }
double natural_log(double x) { return std::log(x); }

auto adam(bool decoupled) {
  return [decoupled](Call& call, const Values& parameters, const Values& gradients,
                     const Values& means, const Values& squares, const Values& largest_squares,
                     const Values& steps, Value rate, Value beta1, Value beta2, Value decay,
                     Value eps, bool amsgrad, bool maximize, Value scale, Value found_infinity) {
    const Update u(call, parameters.at(0), gradients.at(0), scale, found_infinity, maximize);
    const Value g = decoupled ? u.gradient() : u.decayed_gradient(decay);
    const Value old_mean = widen(means.at(0));
    const Value mean = u.set(means[0], old_mean + u.derived(beta1, complement) * (g - old_mean));
    Value square = u.set(
        squares.at(0), u.number(beta2) * widen(squares[0]) + u.derived(beta2, complement) * g * g);
    if (amsgrad) square = u.set(largest_squares.at(0), max(widen(largest_squares[0]), square));

    // `1 - beta^step` would lose most of its digits in float32.
    const auto correction = [&](Value beta) {
      return -expm1(u.number(steps.at(0)) * u.derived(beta, natural_log));
    };
    const Value start =
        decoupled ? u.weights() * (1 - u.number(rate) * u.number(decay)) : u.weights();
    const Value denominator = sqrt(square) / sqrt(correction(beta2)) + u.number(eps);
    u.set(parameters[0], start - u.number(rate) / correction(beta1) * mean / denominator);
    return Values{};
  };
}

Values sgd(Call& call, const Values& parameters, const Values& gradients, const Values& velocities,
           Value decay, Value momentum, Value rate, Value dampening, bool nesterov, bool maximize,
           bool is_first_step, Value scale, Value found_infinity) {
  const Update u(call, parameters.at(0), gradients.at(0), scale, found_infinity, maximize);
  Value g = u.decayed_gradient(decay);
  if (!velocities.empty()) {
    const Value velocity =
        u.set(velocities[0], is_first_step ? g
                                           : u.number(momentum) * widen(velocities[0]) +
                                                 u.derived(dampening, complement) * g);
    g = nesterov ? g + u.number(momentum) * velocity : velocity;
  }
  u.set(parameters[0], u.weights() - u.number(rate) * g);
  return {};
}

Values adagrad(Call& call, const Values& parameters, const Values& gradients, const Values& sums,
               const Values& steps, Value rate, Value rate_decay, Value decay, Value eps,
               bool maximize, Value scale, Value found_infinity) {
  const Update u(call, parameters.at(0), gradients.at(0), scale, found_infinity, maximize);
  const Value g = u.decayed_gradient(decay);
  const Value total = u.set(sums.at(0), widen(sums[0]) + g * g);
  const Value slowed = u.number(rate) / (1 + (u.number(steps.at(0)) - 1) * u.number(rate_decay));
  u.set(parameters[0], u.weights() - slowed * g / (sqrt(total) + u.number(eps)));
  return {};
}

Values unscale(Call& call, const Values& gradients, Value found_infinity, Value inverse_scale) {
  const Value g = widen(gradients.at(0));
  call.overwrite(found_infinity, select(any(~is_finite(g)), 1, found_infinity));
  call.overwrite(gradients[0], g * convert(reshape(inverse_scale, {}), g.dtype()));
  return {};
}

Value update_scale(Call& call, Value scale, Value successes, Value found_infinity, Value growth,
                   Value backoff, Value interval) {
  const Value failed = ne(reshape(found_infinity, {}), 0);
  const Value due = eq(reshape(successes, {}) + 1, convert(interval, successes.dtype()));
  call.overwrite(successes, select(failed | due, 0, successes + 1));
  const Value grown = scale * convert(growth, scale.dtype());
  return select(failed, scale * convert(backoff, scale.dtype()),
                select(due & is_finite(grown), grown, scale));
}

TORUS_LOWERINGS(ops) {
  ops.add("_fused_adam_ _fused_adam_.tensor_lr", adam(false)).per_tensor();
  ops.add("_fused_adamw_ _fused_adamw_.tensor_lr", adam(true)).per_tensor();
  ops.add("_fused_sgd_ _fused_sgd_.tensor_lr", sgd).per_tensor();
  ops.add("_fused_adagrad_ _fused_adagrad_.tensor_lr", adagrad).per_tensor();
  ops.add("_amp_foreach_non_finite_check_and_unscale_", unscale).per_tensor();
  ops.add("_amp_update_scale_", update_scale);
}

}  // namespace
}  // namespace torus::ops
