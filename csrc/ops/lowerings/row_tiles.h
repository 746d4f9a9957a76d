#pragma once

#include <functional>

#include "ops/lowerings/common.h"

namespace torus::ops {

/// Groups of rows whose bounds are data. A loop takes one tile of one group at a time, so the work
/// is that of the rows, and at most one tile more for each group.
class RowTiles {
 public:
  struct Tile {
    Value group;
    Value start;
    /// [tile, 1]: which of its rows are that group's, and are no other tile's.
    Value owned;

    /// Its rows of a matrix.
    Value of(Value x) const;
    /// `x` with the rows that it owns taken from `part`.
    Value put(Value x, Value part) const;
    /// Its group's element of a vector.
    Value own(Value x) const;
  };

  /// Bounds outside the `rows` are clamped.
  RowTiles(Value starts, Value ends, int64_t rows, int64_t tile);

  Value fold(Value state, const std::function<Value(const Tile&, Value)>& step) const;

 private:
  Tile tile_at(Value round) const;

  int64_t rows_;
  int64_t tile_;
  Value starts_, ends_, counts_, totals_;
};

}  // namespace torus::ops
