#include <map>

#include "base/tiles.h"
#include "ir/function.h"
#include "ir/math.h"
#include "ir/reduce.h"
#include "ir/shape.h"
#include "support.h"

namespace torus::testing {
namespace {

using namespace ir;
using enum DType;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<std::string_view> names_of(BrokenRules broken) {
  std::vector<std::string_view> names;
  for (size_t i = 0; i < tpu_rules().size(); ++i) {
    if (broken[i]) names.push_back(tpu_rules()[i].name);
  }
  return names;
}

BrokenRules in_op(const Type& type, const std::function<Value(Value)>& op) {
  return fragment_of("op", {type}, [&](const Values& x) { return Values{op(x[0])}; })->broken_rules;
}

BrokenRules in_kernel(const std::string& text) {
  const Type type{kF32, {}};
  Function::define({Digest::of(text).hex(), text, {type}, {type}, {-1}});
  return in_op(type, [&](Value x) { return Function::named(Digest::of(text).hex()).call({x})[0]; });
}

Value squared(Value x, Precision precision = Precision::kHighest) {
  return matmul(x, x, x.dtype(), precision);
}

Value primitive(Prim prim, Value x, const std::string& attributes = {}) {
  return x.builder().add(prim, x.type(), {x}, attributes);
}

Value pooled(Value x, int64_t size, int64_t dilation, size_t inputs) {
  const Window window{{size}, {1}, {0}, {0}, {dilation}};
  return reduce_window(
      Values(inputs, x), Values(inputs, like(x, 0)), window,
      [&](const Values& all) { return Values(inputs, max(all[0], all.back())); })[0];
}

Value positions(Value x) { return x.builder().iota(kI32, {x.dim(0)}, 0); }

std::string select_and_scatter(const std::string& window) {
  return "%0 = \"stablehlo.select_and_scatter\"(%a, %b, %c) ({\n}, {\n}) {window_dimensions = "
         "array<i64: " +
         window + ">}";
}

std::string product_algorithm(const std::string& type, int passes) {
  return str("algorithm = <lhs_precision_type = ", type, ", rhs_precision_type = ", type,
             ", num_primitive_operations = ", passes, ", allow_imprecise_accumulation = false>");
}

TEST(TpuRules, EachIsTrippedAndHasASource) {
  const Type square{kF32, {4, 4}};
  const Type large{kF32, {1 << 16}};
  const std::multimap<std::string_view, BrokenRules> cases{
      {"int64-product", in_op({kI64, {4, 4}}, [](Value x) { return squared(x); })},
      {"int64-product", in_kernel("stablehlo.dot_general %a, %a : (tensor<4xui64>)")},
      {"int64-product",
       in_kernel("%0 = stablehlo.dot_general\n %a, %a, x = 0\n : (tensor<4xi64>)")},
      {"complex128-fft", in_op({kC128, {4}}, [](Value x) { return primitive(Prim::kFft, x); })},
      {"complex128-fft", in_kernel("stablehlo.fft %a : (tensor<4xcomplex<f64>>)")},
      {"library-call", in_op(square,
                             [](Value x) {
                               return primitive(Prim::kCustomCall, x,
                                                "call_target_name = \"lapack_sgeev\"");
                             })},
      {"library-call", in_kernel("stablehlo.custom_call @lapack_sgetrf_ffi(%a)")},
      {"unbounded-size", in_kernel("%0 = stablehlo.abs %a : tensor<4x?xf32>")},
      {"complex128", in_op({kC128, {4}}, [](Value x) { return exp(x); })},
      {"float64-bits", in_op({kF64, {4}}, [](Value x) { return bitcast(x, kI64); })},
      {"float64-bits", in_kernel("stablehlo.bitcast_convert %a : (tensor<f64>) -> tensor<i64>")},
      {"float64-decomposition",
       in_op({kF64, {4, 4}},
             [](Value x) { return primitive(Prim::kCustomCall, x, "call_target_name = \"Qr\""); })},
      {"complex-reduction",
       in_op({kC64, {4}}, [](Value x) { return primitive(Prim::kAllReduce, x); })},
      {"64-bit-window", in_op({kI64, {300}}, [](Value x) { return pooled(x, 200, 1, 1); })},
      {"dilated-window", in_op(large, [](Value x) { return pooled(x, 200, 2, 2); })},
      {"select-and-scatter", in_kernel(select_and_scatter("1, 2, 2"))},
      {"many-arguments", rules_broken_by_arguments(2001)},
      {"bounded-size",
       in_kernel("stablehlo.cholesky %a : tensor<?x?xf32, #stablehlo.bounds<4, 4>>")},
      {"product-algorithm", in_kernel(product_algorithm("tf32", 1))},
      {"product-algorithm", in_kernel(product_algorithm("bf16", 9))},
      {"float64", in_op({kF64, {4}}, [](Value x) { return sum(x, {0}); })},
      {"sort-for-few", in_op(large,
                             [](Value x) {
                               const Body less = [](const Values& pair) {
                                 return Values{pair[0] < pair[1]};
                               };
                               return narrow(sort({x}, 0, less)[0], 0, 0, 5);
                             })},
      {"gather-by-element", in_op(large, [](Value x) { return take(x, 0, positions(x)); })},
      {"scatter-by-element", in_op(large, [](Value x) { return sum_into(x, 0, positions(x), 9); })},
      {"long-scan", in_op({kF32, {129}}, [](Value x) { return scan(Prim::kAdd, x, 0); })},
      {"random-bits", in_op({kU64, {}}, [](Value x) { return random_bits(x, x, x, {1 << 24}); })},
      {"tile-padding", in_op({kF32, {1 << 18, 4}}, [](Value x) { return -x; })},
      {"one-pass-product", in_op(square, [](Value x) { return squared(x, Precision::kDefault); })},
      {"approximate-function", in_op(square, [](Value x) { return exp(x); })},
      {"subnormal-constant", in_op(square, [](Value x) { return x + 1e-40; })},
  };
  for (const auto& [name, broken] : cases) EXPECT_THAT(names_of(broken), Contains(name));
  for (const TpuRule& rule : tpu_rules()) {
    EXPECT_TRUE(cases.contains(rule.name) && !rule.source.empty()) << rule.name;
  }
}

TEST(TpuRules, PassTheFormsThatATpuTakes) {
  const std::vector<BrokenRules> cases{
      in_op({kI32, {4, 4}}, [](Value x) { return squared(x); }),
      in_op({kF32, {4, 4}}, [](Value x) { return squared(x, Precision::kHigh); }),
      in_op({kI64, {4}}, [](Value x) { return bitcast(x, kF64); }),
      in_op({kC128, {4}}, [](Value x) { return reverse(x, {0}); }),
      in_op({kI64, {300}}, [](Value x) { return scan(Prim::kAdd, x, 0); }),
      in_op({kF32, {300}}, [](Value x) { return pooled(x, 3, 2, 2); }),
      in_op({kF32, {1 << 16, 128}}, [](Value x) { return take(x, 0, positions(x)); }),
      in_kernel("stablehlo.custom_call @tpu_custom_call(%a) : (tensor<8xf32>)"),
      in_kernel("%0 = stablehlo.abs %a : tensor<?xf32, #stablehlo.bounds<4>>"),
      in_kernel("stablehlo.dot_general %a, %a\n  %1:2 = call @f() : () -> tensor<i64>"),
      in_kernel("stablehlo.dot_general %a, %a\n  func.return %b : tensor<i64>"),
      in_kernel(select_and_scatter("1, 2, 2, 1")),
      in_kernel(product_algorithm("bf16", 3)),
      rules_broken_by_arguments(2000),
  };
  for (const BrokenRules broken : cases) EXPECT_THAT(names_of(broken), IsEmpty());
}

TEST(TpuRules, LookIntoLoops) {
  const BrokenRules broken = in_op({kI64, {4, 4}}, [](Value x) {
    return Builder::loop({any(x > 0), x}, [](const Values& state) {
      return Values{state[0], scan(Prim::kAdd, squared(state[1]), 0)};
    })[1];
  });
  EXPECT_THAT(names_of(broken), ElementsAre("int64-product"));
}

TEST(Tiles, PadTheTwoMinorAxes) {
  // The example in XLA's page on error 0102.
  EXPECT_EQ(row_major_tiled_bytes({kBF16, {16, 1280, 40}}), 5242880);
  EXPECT_EQ(tiled_bytes({kBF16, {16, 1280, 40}}), 1638400);
  EXPECT_EQ(tiled_bytes({kF32, {9, 130}}), 16 * 256 * 4);
  EXPECT_EQ(tiled_bytes({kF32, {0, 3}}), 0);
}

}  // namespace
}  // namespace torus::testing
