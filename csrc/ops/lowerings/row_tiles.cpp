#include "ops/lowerings/row_tiles.h"

namespace torus::ops {

Value RowTiles::Tile::of(Value x) const {
  return dynamic_slice(x, {start, like(start, 0)}, {owned.dim(0), x.dim(1)});
}

Value RowTiles::Tile::put(Value x, Value part) const {
  return update_slice(x, select(owned, convert(part, x.dtype()), of(x)), {start, like(start, 0)});
}

Value RowTiles::Tile::own(Value x) const { return squeeze(slice_at(x, 0, group), 0); }

RowTiles::RowTiles(Value starts, Value ends, int64_t rows, int64_t tile)
    : rows_(rows),
      tile_(tile),
      starts_(min(max(starts, 0), static_cast<double>(rows))),
      ends_(min(max(ends, starts_), static_cast<double>(rows))),
      counts_((ends_ - starts_ + static_cast<double>(tile - 1)) / static_cast<double>(tile)),
      totals_(scan(Prim::kAdd, counts_, 0)) {}

Value RowTiles::fold(Value state, const std::function<Value(const Tile&, Value)>& step) const {
  const Value rounds = sum(counts_, {0});
  return loop_while(
      {state}, [&](Value round, const Values& /*state*/) { return round < rounds; },
      [&](Value round, const Values& current) {
        return Values{step(tile_at(round), current[0])};
      })[0];
}

RowTiles::Tile RowTiles::tile_at(Value round) const {
  Tile tile{.group = sum(convert(totals_ <= round, DType::kI32), {0})};
  const Value first = tile.own(starts_) +
                      (round - tile.own(totals_) + tile.own(counts_)) * static_cast<double>(tile_);
  tile.start = min(first, static_cast<double>(rows_ - tile_));
  const Value rows = round.builder().iota(DType::kI32, {tile_, 1}, 0) + tile.start;
  tile.owned = (rows >= first) & (rows < tile.own(ends_));
  return tile;
}

}  // namespace torus::ops
