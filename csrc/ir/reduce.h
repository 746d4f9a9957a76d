#pragma once

// Operations that combine elements: reductions, windows, sorts and contractions.

#include "ir/builder.h"

namespace torus::ir {

/// The scalar, in the type of `x`, that `combine` leaves any other unchanged by.
Value identity_of(Prim combine, Value x);

/// `body` takes the accumulated scalars, then the next ones.
Values reduce(const Values& inputs, const Values& initial, const Dims& axes, const Body& body);
/// `combine` is one of add, multiply, maximum, minimum, and, or.
Value reduce(Prim combine, Value x, const Dims& axes);
inline Value sum(Value x, const Dims& axes) { return reduce(Prim::kAdd, x, axes); }
Value mean(Value x, const Dims& axes);
/// Whether any element at all is true.
Value any(Value mask);
/// Gives a reduction of `original` over `axes` those axes back, with size 1.
Value keep_axes(Value reduced, Value original, const Dims& axes);

/// A sliding window. Each list has an entry for each axis that the window moves along.
struct Window {
  Dims sizes;
  Dims strides;
  Dims low;
  Dims high;
  Dims dilations;
  /// Spreads the input out, as a transposed convolution does.
  Dims input_dilations;

  /// How many positions the window takes over an input of these sizes.
  Dims positions(const Dims& input) const;

  /// Whether it takes each element along `axis` by itself.
  bool stands_still(int64_t axis) const {
    return sizes[axis] == 1 && strides[axis] == 1 && low[axis] == 0 && high[axis] == 0;
  }

  bool is_dilated() const;
  /// Whether it gives the running reduction along `axis`, which has `size` elements.
  bool runs_along(int64_t axis, int64_t size) const;
  /// The one axis that it moves along over an input of these sizes, if it runs along that.
  std::optional<int64_t> scanned_axis(const Dims& input) const;

  /// As the first of a node's `lists`, and back.
  std::vector<Dims> lists() const;
  static Window of(const Node& node);
};

bool has_64_bit_result(const Node& node);

/// The window moves along the last axes.
Values reduce_window(const Values& inputs, const Values& initial, const Window& window,
                     const Body& body);
Value reduce_window(Prim combine, Value x, const Window& window);
/// The running reduction along `axis`.
Values scan(const Values& inputs, const Values& initial, int64_t axis, const Body& body);
Value scan(Prim combine, Value x, int64_t axis);

/// Stable. `before` takes a pair of scalars from each input in turn.
Values sort(const Values& inputs, int64_t axis, const Body& before);
/// The `k` largest along the last axis and their positions, the earlier of equals first. Compilers
/// may differ about NaN.
Values top_k(Value x, int64_t k);

/// On a TPU: one, three or six bfloat16 passes over float32 operands.
/// The last two spell out the roundings of the first two, for a platform that ignores precision.
enum class Precision : uint8_t { kDefault, kHigh, kHighest, kEmulatedDefault, kEmulatedHigh };

/// A matrix product, with any equal leading batch dimensions, accumulated in `result`.
Value matmul(Value a, Value b, DType result, Precision precision);

/// Which of a convolution's first two axes are summed over.
enum class Contraction : uint8_t {
  kChannels,  ///< [N, C, ...] with [O, C / groups, ...] gives [N, O, ...].
  kBatch,     ///< [N, C, ...] with [N, O, ...] gives [O, C / groups, ...]: a weight's gradient.
};

inline Contraction contraction_of(const Node& convolution) {
  return static_cast<Contraction>(convolution.lists.back()[0]);
}

/// `window.sizes` comes from the kernel.
Value convolve(Value x, Value kernel, Window window, int64_t groups, Contraction contraction,
               DType result, Precision precision);

/// Uniform uint32 values from Philox, four for each step of `counter`. Each `round` is another
/// sequence. All three are uint64 scalars.
Value random_bits(Value key, Value counter, Value round, const Dims& dims);

}  // namespace torus::ir
