#include "base/hash.h"

#include <algorithm>

#include "ir/math.h"
#include "support.h"

namespace torus::testing {
namespace {

TEST(Digest, IsXxh3) { EXPECT_EQ(Digest::of("").hex(), "99aa06d3014798d86001c324468d497f"); }

// Even their halves all differ, as 64 good bits would but for one chance in two million.
TEST(Digest, TellsMillionsOfNeighbouringSignaturesApart) {
  const auto range_from = [](int64_t start) {
    return fragment_of("aten::arange", {{DType::kI64, {10}}}, [&](const ir::Values& x) {
      return ir::Values{x[0] + static_cast<double>(start)};
    });
  };
  constexpr int64_t kFirst = 1'000'000;
  constexpr int64_t kCount = 2'000'000;
  std::string text = range_from(kFirst)->text;
  const size_t at = text.find(std::to_string(kFirst));
  std::vector<uint64_t> halves;
  for (int64_t start = kFirst; start < kFirst + kCount; ++start) {
    const Digest digest = Digest::of(text.replace(at, 7, std::to_string(start)));
    halves.insert(halves.end(), {digest.low, digest.high});
  }
  EXPECT_EQ(text, range_from(kFirst + kCount - 1)->text);
  std::ranges::sort(halves);
  EXPECT_EQ(std::ranges::adjacent_find(halves), halves.end());
}

}  // namespace
}  // namespace torus::testing
