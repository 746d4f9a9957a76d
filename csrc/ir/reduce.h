#pragma once

// Operations that combine elements: reductions, windows, sorts and contractions.

#include "ir/builder.h"

namespace torus::ir {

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
};

/// The window moves along the last axes.
Values reduce_window(const Values& inputs, const Values& initial, const Window& window,
                     const Body& body);
Value reduce_window(Prim combine, Value x, const Window& window);
/// The running reduction along `axis`.
Value scan(Prim combine, Value x, int64_t axis);

/// Stable. `before` takes a pair of scalars from each input in turn.
Values sort(const Values& inputs, int64_t axis, const Body& before);

/// On a TPU: one, three or six bfloat16 passes over float32 operands.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

/// A matrix product, with any equal leading batch dimensions, accumulated in `result`.
Value matmul(Value a, Value b, DType result, Precision precision);

/// Which of a convolution's first two axes are summed over.
enum class Contraction : uint8_t {
  kChannels,  ///< [N, C, ...] with [O, C / groups, ...] gives [N, O, ...].
  kBatch,     ///< [N, C, ...] with [N, O, ...] gives [O, C / groups, ...]: a weight's gradient.
};

/// `window.sizes` comes from the kernel.
Value convolve(Value x, Value kernel, Window window, int64_t groups, Contraction contraction,
               DType result, Precision precision);

/// Uniform uint32 values from Philox, four for each step of the uint64 `counter`.
Value random_bits(Value key, Value counter, const Dims& dims);

}  // namespace torus::ir
