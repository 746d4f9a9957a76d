#include "ir/math.h"
#include "ir/reduce.h"
#include "ir/shape.h"
#include "support.h"

namespace torus::testing {
namespace {

using namespace ir;
using ::testing::ElementsAre;
using Ir = DeviceTest;

TEST(Fragment, PrintsOnlyWhatItsResultsNeed) {
  const auto fragment =
      fragment_of("neg", {{DType::kF32, {2}}, {DType::kF32, {2}}}, [](const Values& x) {
        exp(x[0]);
        return Values{-x[1]};
      });
  EXPECT_EQ(fragment->text,
            "(%v0: tensor<2xf32>) -> (tensor<2xf32>) {\n"
            "  %v1 = \"stablehlo.negate\"(%v0) : (tensor<2xf32>) -> (tensor<2xf32>)\n"
            "  \"func.return\"(%v1) : (tensor<2xf32>) -> ()\n}\n");
  EXPECT_EQ(fragment->operation_count, 1);
}

TEST(Fragment, FencesAProductAndAnUpdateButNotIntegers) {
  const auto barriers = [](DType dtype, const Body& body) {
    const std::string text = fragment_of("op", {{dtype, {4}}, {dtype, {4}}}, body)->text;
    int count = 0;
    for (size_t at = 0; (at = text.find("optimization_barrier", at + 1)) != std::string::npos;) {
      ++count;
    }
    return count;
  };
  const Body cube = [](const Values& x) { return Values{x[0] * x[1] * x[1]}; };
  const Body write = [](const Values& x) {
    const Value start = x[0].builder().integer(DType::kI32, 1);
    return Values{update_at(x[0], 0, start, narrow(x[1], 0, 0, 3))};
  };
  EXPECT_EQ(barriers(DType::kF32, cube), 1);
  EXPECT_EQ(barriers(DType::kI32, cube), 0);
  EXPECT_EQ(barriers(DType::kI32, write), 1);
}

TEST(Builder, CastsAHostScalarOnTheHost) {
  Builder builder;
  const Value number = builder.scalar(DType::kF64, {});
  const Fragment fragment("mul", builder.finish({convert(number, DType::kF32) * 2}));
  EXPECT_THAT(fragment.scalars, ElementsAre(DType::kF32));
  EXPECT_EQ(fragment.text.find("f64"), std::string::npos);
}

TEST(Builder, RefusesOperandsThatDoNotAgree) {
  Builder builder;
  const Value x = builder.parameter({DType::kF32, {2, 3}}, 0);
  EXPECT_THROW(x + builder.parameter({DType::kF32, {2}}, 1), Error);
  EXPECT_THROW(x + builder.parameter({DType::kI32, {3}}, 1), Error);
  EXPECT_THROW(matmul(x, x, DType::kF32, Precision::kDefault), Error);
  EXPECT_THROW(reshape(x, {5}), Error);
}

TEST_F(Ir, BroadcastsAndReduces) {
  const auto result = evaluate({upload({2, 3}, {1, 2, 3, 4, 5, 6}), upload({3}, {10, 20, 30})},
                               [](const Values& x) { return Values{sum(x[0] * x[1], {1})}; });
  EXPECT_THAT(result, ElementsAre(140, 320));
}

}  // namespace
}  // namespace torus::testing
