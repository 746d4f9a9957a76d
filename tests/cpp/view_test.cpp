#include "ops/view.h"

#include <numeric>
#include <random>

#include "ir/math.h"
#include "ir/shape.h"
#include "ops/strides.h"
#include "support.h"

namespace torus::testing {
namespace {

using ops::Access;
using ops::View;
using Views = DeviceTest;

const Type kStored{DType::kF32, {4, 5, 6}};

/// The place in the storage of each of the view's elements, in row-major order.
Dims addresses_of(const View& view) {
  Dims addresses{view.offset};
  for (size_t axis = 0; axis < view.sizes.size(); ++axis) {
    Dims longer;
    for (const int64_t start : addresses) {
      for (int64_t i = 0; i < view.sizes[axis]; ++i)
        longer.push_back(start + i * view.strides[axis]);
    }
    addresses = longer;
  }
  return addresses;
}

View random_view(std::mt19937& random) {
  const Dims strides{0, 1, 2, 3, 6, 7, 12, 30, 60};
  while (true) {
    View view;
    for (auto rank = random() % 4; rank > 0; --rank) {
      view.sizes.push_back(1 + static_cast<int64_t>(random() % 4));
      view.strides.push_back(strides[random() % strides.size()]);
    }
    view.offset = static_cast<int64_t>(random() % 60);
    if (view.offset + view.span() <= kStored.elements()) return view;
  }
}

TEST_F(Views, ReadAndWriteExactlyTheirOwnElements) {
  std::mt19937 random(7);
  std::vector<float> storage(kStored.elements());
  std::iota(storage.begin(), storage.end(), 0.F);
  for (int round = 0; round < 120; ++round) {
    const View view = random_view(random);
    SCOPED_TRACE(str(view.sizes, view.strides, " at ", view.offset));
    const Access fixed(view, kStored);
    const Access access = round % 2 == 0 ? fixed : fixed.generalized(view.offset);

    std::vector<float> expected = storage;
    for (const int64_t address : addresses_of(view)) expected[address] = storage[address] + 1000;
    for (const int64_t address : addresses_of(view)) expected.push_back(storage[address]);
    EXPECT_EQ(
        expected, evaluate({upload(kStored.dims, storage)}, [&](const ir::Values& x) {
          const ir::Value offset = x[0].builder().integer(DType::kI32, view.offset);
          const ir::Value contents = access.read(x[0], offset);
          const ir::Value written = access.write(x[0], offset, contents + 1000);
          return ir::Values{ir::concatenate({ir::flatten(written), ir::flatten(contents)}, 0)};
        }));
  }
}

TEST(Access, UsesASliceAndNoGatherForARow) {
  const Access row({DType::kF32, {4, 6}, {30, 1}, 12}, kStored);
  const auto fragment = fragment_of(
      "row", {kStored}, [&](const ir::Values& x) { return ir::Values{row.read(x[0], {})}; });
  EXPECT_THAT(fragment->text, ::testing::HasSubstr("(tensor<4x5x6xf32>) -> (tensor<4x1x6xf32>)"));
}

TEST(Access, AdmitsEveryRowOnceItsOffsetHasVaried) {
  const Access first({DType::kF32, {5, 6}, {6, 1}, 0}, kStored);
  EXPECT_FALSE(first.admits(30));
  const Access any = first.generalized(30);
  for (const int64_t offset : {0, 30, 60, 90}) EXPECT_TRUE(any.admits(offset));
  EXPECT_FALSE(any.admits(120));
}

TEST(Access, RefusesAViewPastTheEndOfItsStorage) {
  EXPECT_THROW(Access({DType::kF32, {121}, {1}}, kStored), Error);
}

TEST(Strides, OfAPointwiseResultFollowTheFirstOperandThatTells) {
  const View transposed{DType::kF32, {2, 3}, {1, 2}};
  const View plain{DType::kF32, {2, 3}, {3, 1}};
  const View row{DType::kF32, {3}, {1}};
  EXPECT_EQ(ops::pointwise_strides({2, 3}, {row, transposed}), (Dims{1, 2}));
  EXPECT_EQ(ops::pointwise_strides({2, 3}, {plain, transposed}), (Dims{3, 1}));
}

}  // namespace
}  // namespace torus::testing
