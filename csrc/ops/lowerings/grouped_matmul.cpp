// Products in which each group of rows has a matrix of its own, as in a mixture of experts. The
// groups' sizes are data.

#include "ops/lowerings/matrix.h"
#include "ops/lowerings/row_tiles.h"

namespace torus::ops {
namespace {

constexpr int64_t kSmallestTile = 8;
constexpr int64_t kLargestTile = 512;

/// `ends` has the row at which each group ends.
RowTiles tiles_of_groups(Call& call, Value ends, int64_t rows) {
  require(ends.rank() == 1 && ends.dtype() == DType::kI32, "the offsets must be a vector of int32");
  const Value starts = pad_axis(ends, 0, 1, -1);
  call.check((ends < starts) | (ends > call.builder.integer(DType::kI32, rows)), ErrorKind::kIndex,
             str("a group ends at row {}, which is before its start or past the ", rows, " rows"),
             ends);
  const int64_t mean = rows / std::max<int64_t>(ends.dim(0), 1);
  int64_t tile = kSmallestTile;
  while (tile < kLargestTile && 2 * tile <= mean) tile *= 2;
  tile = std::min(tile, rows);
  call.product_rounds = rows / tile + ends.dim(0) / 2;
  return {starts, ends, rows, tile};
}

Value unrounded_product(Call& call, Value a, Value b) {
  return matmul(a, b, widen(a).dtype(), call.precision_for(a.dtype()));
}

/// [rows, depth] by [groups, depth, columns]. Rows past the last group give zeros.
Value ragged_rows(Call& call, Value left, Value right, Value ends) {
  if (right.dtype() != DType::kI8) require_same_dtype({left, right});
  require(left.rank() == 2 && right.rank() == 3 && left.dim(1) == right.dim(1) &&
              ends.elements() == right.dim(0),
          "cannot multiply ", left.dims(), " by ", right.dims(), " in ", ends.elements(),
          " groups");
  const Value zeros = full(call.builder, {left.dtype(), {left.dim(0), right.dim(2)}}, 0);
  if (left.elements() == 0 || right.elements() == 0) return zeros;
  const auto multiply_tile = [&](const RowTiles::Tile& tile, Value result) {
    const Value matrix = convert(tile.own(right), left.dtype());
    return tile.put(result, unrounded_product(call, tile.of(left), matrix));
  };
  return tiles_of_groups(call, ends, left.dim(0)).fold(zeros, multiply_tile);
}

/// [rows, depth] and [rows, columns] give [groups, depth, columns], summed over each group's rows.
Value ragged_sums(Call& call, Value left, Value right, Value ends) {
  require_same_dtype({left, right});
  require(left.rank() == 2 && right.rank() == 2 && left.dim(0) == right.dim(0),
          "cannot pair the rows of ", left.dims(), " and ", right.dims());
  const Value zeros =
      full(call.builder, {widen(left).dtype(), {ends.elements(), left.dim(1), right.dim(1)}}, 0);
  if (left.elements() == 0 || zeros.elements() == 0) return convert(zeros, left.dtype());
  const auto add_tile = [&](const RowTiles::Tile& tile, Value sums) {
    // Both sides are masked, since another group's rows may hold NaN.
    const auto own = [&](Value x) { return select(tile.owned, tile.of(x), 0); };
    const Value product = unrounded_product(call, transposed(own(left)), own(right));
    return update_at(sums, 0, tile.group, slice_at(sums, 0, tile.group) + product);
  };
  return convert(tiles_of_groups(call, ends, left.dim(0)).fold(zeros, add_tile), left.dtype());
}

Value grouped_product(Call& call, Value a, Value b, Value ends, Value bias, optional<DType> dtype) {
  require(!bias && dtype.value_or(a.dtype()) == a.dtype() && a.rank() >= 2 && b.rank() >= 2 &&
              bool(ends) == (a.rank() == 2 || b.rank() == 2),
          "bad arguments");
  require_same_dtype({a, b});
  if (!ends) return convert(unrounded_product(call, a, b), a.dtype());
  if (b.rank() == 3) return ragged_rows(call, a, b, ends);
  if (a.rank() == 2) return ragged_sums(call, transposed(a), b, ends);
  return transposed(ragged_rows(call, transposed(b), transposed(a), ends));
}

TORUS_LOWERINGS(ops) {
  ops.add("_grouped_mm", grouped_product).contraction();
  ops.add("torus::ragged_dot", ragged_rows).contraction();
  ops.add("torus::ragged_dot_weight_grad", ragged_sums).contraction();
}

}  // namespace
}  // namespace torus::ops
