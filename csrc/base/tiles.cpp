#include "base/tiles.h"

#include <algorithm>
#include <bit>

namespace torus {
namespace {

constexpr int64_t kLanes = 128;
constexpr int64_t kSublanes = 8;
constexpr int64_t kWordBytes = 4;

int64_t rounded_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

int64_t bytes_with_minor_axes(const Type& type, int64_t rows, int64_t columns) {
  if (type.elements() == 0) return 0;
  // A few rows get a lower tile, and narrow elements share a word with the rows below them.
  const int64_t fewest = std::max<int64_t>(kWordBytes / size_of(type.dtype), 1);
  const auto covering = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  const int64_t height = std::clamp(covering, fewest, kSublanes);
  return type.bytes() / (rows * columns) * rounded_up(rows, height) * rounded_up(columns, kLanes);
}

}  // namespace

int64_t row_major_tiled_bytes(const Type& type) {
  if (type.dims.size() < 2) return rounded_up(type.bytes(), kLanes * kWordBytes);
  return bytes_with_minor_axes(type, type.dims.end()[-2], type.dims.back());
}

int64_t tiled_bytes(const Type& type) {
  int64_t least = row_major_tiled_bytes(type);
  for (const int64_t& rows : type.dims) {
    for (const int64_t& columns : type.dims) {
      if (&rows != &columns) least = std::min(least, bytes_with_minor_axes(type, rows, columns));
    }
  }
  return least;
}

}  // namespace torus
