// The gamma, zeta and error functions and their relatives.

#include <array>
#include <cmath>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

using std::numbers::pi;
using std::numbers::sqrt2;

Value is_pole(Value x) { return (x <= 0) & eq(x, floor(x)); }

Value digamma(Value x) {
  const Value at_zero = select(sign_bit(x), kInfinity, like(x, -kInfinity));
  return select(eq(x, 0), at_zero, select(eq(x, kInfinity), x, unary(Prim::kDigamma, x)));
}

/// Hurwitz's: a direct sum until the argument is large, and then Euler and Maclaurin's formula.
Value zeta(Value s, Value q) {
  // The Bernoulli numbers B(2k) for k from 1.
  constexpr std::array kBernoulli{1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                  5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
  const Value start = broadcast_to(q, broadcast_dims(s.dims(), q.dims()));
  const auto unfinished = [&](Value round, const Values& state) {
    return ((round < 9) | (state[0] < 9)) & ~is_pole(q);
  };
  const Values head =
      loop_while({start, broadcast_to(like(q, 0), start.dims())}, unfinished,
                 [&](Value round, const Values& state) {
                   const Value going = unfinished(round, state);
                   return Values{select(going, state[0] + 1, state[0]),
                                 select(going, state[1] + pow(state[0], -s), state[1])};
                 });
  const Value a = head[0];
  const Value power = pow(a, -s);
  Value tail = power * (a / (s - 1) + 0.5);
  Value term = power * s / (2 * a);
  for (double k = 2; const double bernoulli : kBernoulli) {
    tail = tail + bernoulli * term;
    term = term * ((s + (k - 1)) / a) * ((s + k) / a) / ((k + 1) * (k + 2));
    k += 2;
  }
  const Value total = head[1] + select(eq(power, 0), 0, tail);
  const Value defined =
      select(is_pole(q), kInfinity, select((q <= 0) & ne(s, floor(s)), kNaN, total));
  return select(eq(s, 1), kInfinity, select(s < 1, kNaN, defined));
}

Value polygamma(int64_t order, Value x) {
  if (order == 0) return digamma(x);
  const auto s = static_cast<double>(order + 1);
  if (order > 1) return (order % 2 == 0 ? -1 : 1) * std::tgamma(s) * zeta(like(x, s), x);
  const Value reflected = x < 0.5;
  const Value direct = zeta(like(x, 2), select(reflected, 1 - x, x));
  const Value sine = sin(pi * (x - unary(Prim::kRound, x)));
  return select(reflected, pi * pi / (sine * sine) - direct, direct);
}

/// The first terms of Temme's expansion of the incomplete gamma function for a huge `a`.
Value uniform_expansion(Value a, Value x, bool upper) {
  const Value deficit = log_ratio_deficit(x, a);
  const Value eta = sign(x - a) * min(sqrt(2 * deficit), 1);
  const Value rest =
      exp(-a * deficit) * rsqrt(2 * pi * a) * (eta * (1.0 / 12 - eta * (2.0 / 135)) - 1.0 / 3);
  const double side = upper ? 1 : -1;
  return 0.5 * unary(Prim::kErfc, side * eta * sqrt(a / 2)) + side * rest;
}

/// The regularized incomplete gamma function: by its series below `a + 1`, and above that its
/// complement by a continued fraction.
auto incomplete_gamma(bool upper) {
  return [upper](Value a, Value x) {
    constexpr double kMaxTerms = 20000;
    const double epsilon = epsilon_of(a.dtype());
    const Value regular = (a > 0) & (x > 0) & is_finite(a) & is_finite(x);
    const Value huge = a > 1e5;
    const Value by_series = x < a + 1;
    const Value one = broadcast_to(like(a, 1), regular.dims());

    const Value series = loop_while(
        {one, one},
        [&](Value n, const Values& state) {
          return regular & ~huge & by_series & (state[1] > epsilon / 2 * state[0]) &
                 (n < kMaxTerms);
        },
        [&](Value n, const Values& state) {
          const Value term = state[1] * x / (a + convert(n + 1, a.dtype()));
          return Values{state[0] + term, term};
        })[0];
    // Lentz's method. The state is the value, its two running ratios, and the last change.
    const Value first = 1 / (x + 1 - a);
    const auto changing = [&](Value n, const Values& state) {
      return regular & ~huge & ~by_series & (abs(state[3] - 1) > epsilon) & (n < kMaxTerms);
    };
    const Value fraction = loop_while(
        {first, one * 1e30, first, one * 0}, changing, [&](Value round, const Values& state) {
          const Value n = convert(round + 1, a.dtype());
          const Value numerator = n * (a - n);
          const Value denominator = x + 1 - a + 2 * n;
          const Value c = denominator + numerator / state[1];
          const Value d = 1 / (denominator + numerator * state[2]);
          const Value change = select(changing(round, state), c * d, 1);
          return Values{state[0] * change, c, d, change};
        })[0];

    const Value direct = exp(log_gamma_kernel(a, x)) * select(by_series, series / a, fraction);
    const Value value = select(huge, uniform_expansion(a, x, upper),
                               select(upper ? ~by_series : by_series, direct, 1 - direct));
    const Value all_below = eq(a, 0) | (is_inf(x) & ~is_inf(a));
    const Value undefined = (a < 0) | (x < 0) | (eq(a, 0) & ~(x > 0)) | (is_inf(a) & is_inf(x)) |
                            (is_nan(a) & is_finite(x) & ne(x, 0)) | (is_nan(x) & ~is_inf(a));
    return select(regular, value,
                  select(undefined, kNaN, convert(upper ? ~all_below : all_below, a.dtype())));
  };
}

/// `exp(x^2) erfc(x)`, by Laplace's continued fraction once `erfc` is small.
Value erfcx(Value x) {
  Value fraction = x;
  for (int k = x.dtype() == DType::kF64 ? 32 : 12; k > 0; --k) fraction = x + (k / 2.0) / fraction;
  // Squaring the leading bits is exact, and the rounding of `x^2` would be magnified.
  const Value head = trunc(x * 64) / 64;
  const Value near = exp(head * head) * exp((x - head) * (x + head)) * unary(Prim::kErfc, x);
  return select(x > 3, std::numbers::inv_sqrtpi / fraction, select(x < -27, kInfinity, near));
}

Value log_ndtr(Value x) {
  const Value t = x * (1 / sqrt2);
  return select(x < -1, log(erfcx(-t) / 2) - t * t, log1p(-unary(Prim::kErfc, t) / 2));
}

/// In the tails, `2p - 1` has lost the digits of `p`, so Newton's method works on its logarithm.
Value ndtri(Value p) {
  const Value target = log(min(p, 1 - p));
  const Value t = sqrt(-2 * target);
  const Value tail =
      loop_times(4, {log(t * std::sqrt(2 * pi)) / t - t}, [&](Value, const Values& state) {
        const Value u = state[0] * (-1 / sqrt2);
        const Value scaled = erfcx(u);
        return Values{state[0] - (log(scaled / 2) - u * u - target) * scaled * std::sqrt(pi / 2)};
      })[0];
  const Value lower = select(eq(target, -kInfinity), target, tail);
  return select(abs(p - 0.5) < 0.45, sqrt2 * unary(Prim::kErfInv, 2 * p - 1),
                select(p < 0.5, lower, -lower));
}

/// `eps` and `1 - eps`, rounded as the elements of `x` were.
std::pair<Value, Value> logit_edges(const Call& call, Value x, double eps) {
  const Value low = convert_through(like(x, eps), call.result_dtype, x.dtype());
  return {low, convert_through(1 - low, call.result_dtype, x.dtype())};
}

Value logit(Call& call, Value x, optional<double> eps) {
  if (eps && *eps >= 0) {
    const auto [low, high] = logit_edges(call, x, *eps);
    x = select(x < low, low, select(x > high, high, x));
  }
  return log(x / (1 - x));
}

Value logit_backward(Call& call, Value grad, Value x, optional<double> eps) {
  const bool clamped = eps && *eps >= 0;
  const auto [low, high] = logit_edges(call, x, clamped ? *eps : 0);
  return select((x < low) | (x > high), clamped ? 0 : kNaN, grad / (x * (1 - x)));
}

TORUS_LOWERINGS(ops) {
  ops.pointwise("lgamma", [](Value x) { return unary(Prim::kLgamma, x); });
  ops.pointwise("digamma", digamma);
  ops.pointwise("polygamma", polygamma);
  ops.pointwise("special_zeta", zeta);
  ops.pointwise("igamma", incomplete_gamma(false));
  ops.pointwise("igammac", incomplete_gamma(true));
  ops.pointwise("special_erfcx", erfcx);
  ops.pointwise("special_log_ndtr", log_ndtr);
  ops.pointwise("special_ndtri", ndtri);
  ops.pointwise("logit", logit);
  ops.pointwise("logit_backward", logit_backward);
  ops.pointwise("special_entr", [](Value x) {
    return select(x < 0, -kInfinity, select(eq(x, 0), 0, -x * log(x)));
  });
  ops.pointwise("special_xlog1py",
                [](Value x, Value y) { return select(eq(x, 0) & ~is_nan(y), 0, x * log1p(y)); });
  ops.pointwise("sinc", [](Value x) { return select(eq(x, 0), 1, sin(pi * x) / (pi * x)); })
      .complex();
}

}  // namespace
}  // namespace torus::ops
