#include "ir/masks.h"

#include "ir/math.h"
#include "ir/reduce.h"
#include "ir/shape.h"

namespace torus::ir {

std::optional<int64_t> axis_for_mask(Value x, const Values& indices) {
  constexpr int64_t kMostPasses = 8;
  constexpr int64_t kMostElementsPerIndex = 128;
  if (std::ssize(indices) != x.rank() || indices[0].rank() != x.rank() || x.rank() < 2 ||
      x.dtype() > DType::kF32) {
    return std::nullopt;
  }
  Dims picking;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Node& node = indices[axis].node();
    const bool counts = node.prim == Prim::kIota && node.lists[0][0] == axis;
    if (!counts || indices[axis].dim(axis) != x.dim(axis)) picking.push_back(axis);
  }
  if (picking.size() != 1) return std::nullopt;
  const int64_t picks = indices[0].dim(picking[0]);
  const int64_t line = x.dim(picking[0]);
  // A permutation keeps one form at every length, so that lengths within a bound share a program.
  const bool pays =
      picks <= kMostPasses && 2 * picks <= line && line <= picks * kMostElementsPerIndex;
  return pays ? std::optional(picking[0]) : std::nullopt;
}

Value gather_by_mask(Value x, int64_t axis, Value index) {
  Builder& builder = x.builder();
  Dims dims = x.dims();
  dims.insert(dims.begin() + axis, index.dim(axis));
  const Value clamped = min(max(index, 0), builder.integer(index.dtype(), x.dim(axis) - 1));
  const Value chosen = eq(broadcast(clamped, dims, other_axes(x.rank() + 1, {axis + 1})),
                          builder.iota(index.dtype(), dims, axis + 1));
  // On the bits, since a sum would lose the sign of a zero, and denormal numbers.
  const int64_t size = size_of(x.dtype());
  const DType word = size == 4 ? DType::kU32 : size == 2 ? DType::kU16 : DType::kU8;
  const Value bits = is_float(x.dtype()) ? bitcast(x, word) : x;
  const Value candidates = broadcast(bits, dims, other_axes(x.rank() + 1, {axis}));
  return bitcast(reduce(Prim::kOr, select(chosen, candidates, 0), {axis + 1}), x.dtype());
}

Value scatter_by_mask(Value x, int64_t axis, Value index, Value updates,
                      const std::function<Value(Value, Value)>& combine) {
  const Value here = x.builder().iota(index.dtype(), x.dims(), axis);
  for (int64_t pick = 0; pick < index.dim(axis); ++pick) {
    const Value update = broadcast_to(narrow(updates, axis, pick, 1), x.dims());
    x = select(eq(narrow(index, axis, pick, 1), here), combine(x, update), x);
  }
  return x;
}

}  // namespace torus::ir
