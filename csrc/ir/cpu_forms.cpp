#include "ir/cpu_forms.h"

#include <algorithm>

#include "ir/math.h"
#include "ir/reduce.h"
#include "ir/rewrite.h"
#include "ir/shape.h"

namespace torus::ir {
namespace {

Value kept_apart(Value x) { return unary(Prim::kBarrier, x); }

/// The largest divisor of `size` that is at most `most`, unless it is below `least`. Then `most`.
int64_t divisor_of(int64_t size, int64_t least, int64_t most) {
  if (size <= most) return size;
  for (int64_t divisor = most; divisor >= least; --divisor) {
    if (size % divisor == 0) return divisor;
  }
  return most;
}

/// XLA's own stages are windows, which are not vectorized and take their operand from memory.
class Stages {
 public:
  Stages(const Node& node, Value initial)
      : body_(node.regions), axes_(node.lists[0]), initial_(initial) {
    std::ranges::sort(axes_);
  }

  /// Empty if one loop will do.
  Values reduce(Value x) const {
    if (x.elements() == 0 || is_short(x)) return {};
    while (!is_short(x)) x = kept_apart(is_one_row(x) ? by_stretches(x) : by_slabs(x));
    return {reduced(x, axes_)};
  }

 private:
  // What one loop adds up without losing digits, or striding through memory.
  static constexpr int64_t kLongestRow = 2048;
  static constexpr int64_t kLongestColumn = 64;
  /// A longer loop is not unrolled, and then the one around it is not vectorized.
  static constexpr int64_t kMostSlabs = 16;

  int64_t length(Value x) const { return product(pick(x.dims(), axes_)); }
  bool is_innermost(Value x) const {
    return product(pick(x.dims(), axes_between(axes_.back() + 1, x.rank()))) == 1;
  }
  bool is_one_row(Value x) const { return is_innermost(x) && length(x) == x.dim(axes_.back()); }
  bool is_short(Value x) const {
    return length(x) <= (is_innermost(x) ? kLongestRow : kLongestColumn);
  }

  Value reduced(Value x, const Dims& axes) const {
    const Type type{x.dtype(), pick(x.dims(), other_axes(x.rank(), axes))};
    return x.builder().add(Prim::kReduce, {type}, {x, initial_},
                           "dimensions = " + array_attribute(axes), body_, {axes})[0];
  }

  Value filled_up(Value x, int64_t axis, int64_t multiple) const {
    Dims missing(x.rank(), 0);
    missing[axis] = (multiple - x.dim(axis) % multiple) % multiple;
    return pad(x, initial_, Dims(x.rank(), 0), missing);
  }

  Value by_stretches(Value x) const {
    const int64_t axis = axes_.back();
    const int64_t stretch = divisor_of(x.dim(axis), kLongestColumn, kLongestRow);
    x = filled_up(x, axis, stretch);
    Dims dims = x.dims();
    dims[axis] /= stretch;
    return reduced(reshape(x, joined(dims, {stretch})), {x.rank()});
  }

  /// Combines parts that lie far apart, so that any layout leaves a contiguous loop within.
  Value by_slabs(Value x) const {
    Dims split;
    Dims taken;
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const int64_t room = kMostSlabs / product(pick(split, taken));
      const bool takes = room > 3 && std::ranges::binary_search(axes_, axis);
      const int64_t slabs = takes ? divisor_of(x.dim(axis), 3, room) : 1;
      x = filled_up(x, axis, slabs);
      if (slabs > 1) {
        taken.push_back(std::ssize(split));
        split.push_back(slabs);
      }
      split.push_back(x.dim(axis) / slabs);
    }
    return reduced(reshape(x, split), taken);
  }

  Regions body_;
  Dims axes_;
  Value initial_;
};

// The library has no bfloat16, and wants its channels last. XLA would fuse that transpose with all
// that leads to an operand, and read each input of the fusion with a stride.
Values convolution_apart(const Node& node, Value image, Value kernel) {
  constexpr int64_t kFewestElements = 1 << 16;
  const Type& result = node.types[0];
  const bool is_large = image.elements() >= kFewestElements;
  if (!is_large && result.dtype != DType::kBF16) return {};
  const Type wide{result.dtype == DType::kBF16 ? DType::kF32 : result.dtype, result.dims};
  Values operands{convert(image, wide.dtype), convert(kernel, wide.dtype)};
  if (is_large) std::ranges::transform(operands, operands.begin(), kept_apart);
  return {convert(image.builder().add(node.prim, wide, operands, node.attributes, node.lists),
                  result.dtype)};
}

// The library would first copy the weights, and widen them if they are bfloat16.
bool is_faster_as_sums(Value rows) {
  if (rows.dtype() == DType::kBF16) return rows.dim(0) <= 16;
  return rows.dtype() == DType::kF32 && rows.dim(0) <= 4 && rows.dim(1) <= 2048;
}

Value product_as_sums(Value weights, Value rows) {
  const Dims dims{weights.dim(0), rows.dim(0), rows.dim(1)};
  const auto spread = [&](Value x, const Dims& axes) {
    return broadcast(convert(kept_apart(x), DType::kF32), dims, axes);
  };
  return sum(spread(weights, {0, 2}) * spread(rows, {1, 2}), {2});
}

// The library copies the right operand into a layout of its own, slowly if that is transposed.
// With few rows on the left, the copy would be most of the work.
Values product_from_the_left(const Node& node, Value left, Value right) {
  constexpr int64_t kMostRows = 64;
  constexpr int64_t kFewestWeights = 1 << 15;
  constexpr int64_t kLongestFusedRow = 4095;  // For one such row, XLA makes a good loop itself.
  if (right.node().prim != Prim::kTranspose || left.rank() != 2 || left.dim(0) > kMostRows ||
      right.elements() < kFewestWeights) {
    return {};
  }
  if (left.dim(0) == 1 && left.dim(1) <= kLongestFusedRow && left.dtype() != DType::kBF16) {
    // It would take in all that leads to the row, and work that out again for each result.
    return {left.builder().add(Prim::kDot, node.types[0], {kept_apart(left), right},
                               node.attributes, node.lists)};
  }
  const Value weights = right.operand(0);
  const Type type{node.types[0].dtype, {weights.dim(0), left.dim(0)}};
  const Value product =
      is_faster_as_sums(left)
          ? convert(product_as_sums(weights, left), type.dtype)
          : left.builder().add(
                Prim::kDot, type, {weights, left},
                "dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1], "
                "rhs_contracting_dimensions = [1]>");
  return {transpose(kept_apart(product), {1, 0})};
}

// The scores of a token that is being decoded. They would be a transpose, and a call of the library
// for each head.
Values small_products_as_sums(const Node& node, Value left, Value right) {
  constexpr int64_t kMostRows = 8;
  constexpr int64_t kMostKeyElements = 1 << 16;
  constexpr int64_t kLongestHead = 256;
  const bool is_real = left.dtype() == DType::kF32 || left.dtype() == DType::kBF16;
  if (!is_real || right.node().prim != Prim::kTranspose || left.dim(1) > kMostRows ||
      right.elements() > kMostKeyElements || left.dim(2) > kLongestHead) {
    return {};
  }
  const Dims dims{left.dim(0), left.dim(1), right.dim(2), left.dim(2)};
  const Value terms = broadcast(convert(left, DType::kF32), dims, {0, 1, 3}) *
                      broadcast(convert(transpose(right, {0, 2, 1}), DType::kF32), dims, {0, 2, 3});
  return {convert(sum(terms, {3}), node.types[0].dtype)};
}

Values cpu_form(const Node& node, const Values& operands) {
  if (node.prim == Prim::kReduce && node.types.size() == 1) {
    return Stages(node, operands[1]).reduce(operands[0]);
  }
  if (node.prim == Prim::kConvolution) return convolution_apart(node, operands[0], operands[1]);
  if (node.prim != Prim::kDot) return {};
  return operands[0].rank() == 3 ? small_products_as_sums(node, operands[0], operands[1])
                                 : product_from_the_left(node, operands[0], operands[1]);
}

}  // namespace

std::optional<Graph> with_cpu_forms(const Graph& graph) {
  const auto may_change = [](const Node& node) {
    return node.prim == Prim::kDot || node.prim == Prim::kConvolution || !node.regions.empty();
  };
  return std::ranges::any_of(graph.nodes, may_change) ? rewritten(graph, cpu_form) : std::nullopt;
}

std::string disabled_cpu_passes(bool has_kernels) {
  // The first drops barriers before fusion, and ir/fences.h needs them to the end. The second makes
  // one kernel of a small loop, and fails if that holds a barrier.
  const std::string always = "cse_barrier_expander,small-while-loop-hoisting";
  // The last widens a whole bfloat16 tensor to write a few rows of it.
  return has_kernels ? always : always + ",tree_reduction_rewriter,float-normalization-bf16";
}

}  // namespace torus::ir
