#include "ir/tpu_rules.h"

#include <algorithm>
#include <array>

#include "base/tiles.h"
#include "ir/function.h"
#include "ir/reduce.h"

namespace torus::ir {

struct TpuRule::Operation {
  const Graph& graph;
  const Node& node;

  template <class... Prims>
  bool is(Prims... prims) const {
    return ((node.prim == prims) || ...);
  }
  const Type& result() const { return node.types[0]; }
  const Type& operand(size_t index) const { return graph.type_of(node.operands[index]); }
  bool says(std::string_view words) const {
    return node.attributes.find(words) != std::string::npos;
  }

  /// Among its operands and results.
  bool has(DType dtype) const {
    return std::ranges::count(node.types, dtype, &Type::dtype) > 0 ||
           std::ranges::any_of(node.operands,
                               [&](Use use) { return graph.type_of(use).dtype == dtype; });
  }
  bool has_doubles() const { return has(DType::kF64) || has(DType::kC128); }

  /// What one with a body computes is judged in that body.
  bool computes() const {
    using enum Prim;
    return node.regions.empty() &&
           !is(kParameter, kScalar, kConstant, kBroadcast, kReshape, kTranspose, kReverse, kSlice,
               kDynamicSlice, kDynamicUpdateSlice, kConcatenate, kPad, kGather, kSelect, kBarrier,
               kBitcast, kReal, kImag, kComplex, kAllGather, kAllToAll, kCollectivePermute);
  }

  /// For a gather or a scatter: whether it moves a great many elements, each by its own index.
  bool goes_by_element(const Type& moved) const {
    constexpr int64_t kManyIndices = 1 << 16;
    const int64_t indices = operand(1).elements() / operand(1).dims.back();
    return indices >= kManyIndices && indices == moved.elements();
  }
};

namespace {

using Operation = TpuRule::Operation;
using Effect = TpuRule::Effect;
using Words = std::initializer_list<std::string_view>;

bool has_any(std::string_view text, Words words) {
  return std::ranges::any_of(words, [&](auto word) { return text.find(word) != text.npos; });
}

/// What follows each `opening`, up to the next `closing` or the end.
std::vector<std::string_view> stretches(std::string_view text, std::string_view opening,
                                        char closing = '\0') {
  std::vector<std::string_view> found;
  for (size_t at = text.find(opening); at != text.npos; at = text.find(opening, at)) {
    at += opening.size();
    found.push_back(text.substr(at, text.find(closing, at) - at));
  }
  return found;
}

/// Up to the next that gives a result, or the end of the body: one may span lines.
std::string_view first_operation(std::string_view text) {
  for (size_t at = text.find('\n'); at != text.npos; at = text.find('\n', at + 1)) {
    const std::string_view line =
        text.substr(std::min(text.find_first_not_of(" \t", at + 1), text.size()));
    const bool gives_result = line.starts_with('%') && line.find('=') < line.find_first_of(",)\n");
    if (gives_result || line.substr(0, line.find_first_of(" \n")).ends_with("return")) {
      return text.substr(0, at);
    }
  }
  return text;
}

bool has_operation(std::string_view text, std::string_view name, Words with_any) {
  return std::ranges::any_of(stretches(text, name),
                             [&](auto rest) { return has_any(first_operation(rest), with_any); });
}

bool scatters_into_windows_of_most_axes(std::string_view text) {
  return std::ranges::any_of(stretches(text, "select_and_scatter"), [](auto rest) {
    const auto sizes = stretches(rest, "window_dimensions = array<i64:", '>');
    return !sizes.empty() && stretches(str(sizes[0], ','), " 1,").size() < 2;
  });
}

bool names_other_algorithm(std::string_view text) {
  const auto any_but = [&](std::string_view field, Words allowed) {
    return std::ranges::any_of(stretches(text, field, ','),
                               [&](auto value) { return std::ranges::count(allowed, value) == 0; });
  };
  return any_but("hs_precision_type = ", {"bf16"}) ||
         any_but("num_primitive_operations = ", {"1", "3", "6"});
}

bool is_short_part_of_sort(const Operation& op) {
  if (!op.is(Prim::kSlice)) return false;
  const Node& source = op.graph.nodes[op.node.operands[0].node];
  if (source.prim != Prim::kSort) return false;
  const int64_t axis = source.lists[0][0];
  return op.result().dims[axis] * 8 <= source.types[0].dims[axis];
}

bool is_long_scan(const Operation& op) {
  constexpr int64_t kLongestInOnePass = 128;
  if (!op.is(Prim::kReduceWindow)) return false;
  const std::optional<int64_t> axis = Window::of(op.node).scanned_axis(op.operand(0).dims);
  return axis && op.result().dims[*axis] > kLongestInOnePass;
}

bool is_subnormal_constant(const Operation& op) {
  return op.is(Prim::kConstant) && op.result().dtype == DType::kF32 &&
         std::ranges::any_of(op.node.lists[0], [](int64_t bits) {
           return (bits & 0x7f800000) == 0 && (bits & 0x007fffff) != 0;
         });
}

bool stores_badly_tiled_result(const Operation& op) {
  constexpr int64_t kLarge = 1 << 20;
  return std::ranges::any_of(op.graph.results, [&](Use use) {
    const Type& type = op.graph.type_of(use);
    return &op.graph.nodes[use.node] == &op.node && type.elements() >= kLarge &&
           row_major_tiled_bytes(type) >= 4 * type.bytes();
  });
}

constexpr std::string_view kArgumentsRule = "many-arguments";

// In a source, jax is jax-ml/jax, xla is openxla/xla, and torch_tpu is google-pytorch/torch_tpu.
constexpr std::array kTpuRules{
    TpuRule{"int64-product", Effect::kRefused, "A TPU has no matrix product of 64-bit integers.",
            "libtpu 0.0.55; pytorch/xla, torch_xla/csrc/aten_xla_type.cpp",
            [](const Operation& op) {
              return op.is(Prim::kDot) && (op.has(DType::kI64) || op.has(DType::kU64));
            },
            [](std::string_view text) { return has_operation(text, "dot_general", {"i64>"}); }},
    TpuRule{"complex128-fft", Effect::kRefused, "A TPU has no FFT in complex128.",
            "libtpu 0.0.55; jax#19769",
            [](const Operation& op) { return op.is(Prim::kFft) && op.has_doubles(); },
            [](std::string_view text) { return has_operation(text, "stablehlo.fft", {"<f64>"}); }},
    TpuRule{"library-call", Effect::kRefused,
            "A TPU cannot call the libraries of a CPU or a GPU, such as LAPACK.",
            "jax, jax/_src/lax/linalg.py",
            [](const Operation& op) {
              return op.is(Prim::kCustomCall) &&
                     !has_any(op.node.attributes, {"\"Qr\"", "\"Eigh\"", "\"LuDecomposition\"",
                                                   "\"ProductOfElementaryHouseholderReflectors\""});
            },
            [](std::string_view text) {
              return has_operation(text, "stablehlo.custom_call",
                                   {"lapack_", "blas_", "solver_", "__cublas$", "__cudnn$",
                                    "__gpu$", "mosaic_gpu", "triton_kernel_call"});
            }},
    TpuRule{"unbounded-size", Effect::kRefused, "A TPU needs a bound on every dimension.",
            "pytorch/xla, docs/source/learn/dynamic_shape.md", nullptr,
            [](std::string_view text) {
              return std::ranges::any_of(stretches(text, "tensor<", '>'), [](auto type) {
                return has_any(type, {"?x"}) && !has_any(type, {"bounds"});
              });
            }},

    TpuRule{"complex128", Effect::kMayBeRefused,
            "A TPU may refuse arithmetic in complex128, so there such an op runs on the CPU. Use "
            "complex64.",
            "pytorch/xla#6197; jax, tests/lax_test.py",
            [](const Operation& op) { return op.computes() && op.has(DType::kC128); },
            [](std::string_view text) { return has_any(text, {"complex<f64>"}); }, true},
    TpuRule{"float64-bits", Effect::kMayBeRefused,
            "A TPU cannot read the bits of a float64, so there the CPU reads them.",
            "jax#11831, jax#30629",
            [](const Operation& op) {
              return op.is(Prim::kBitcast, Prim::kNextAfter) && op.operand(0).dtype == DType::kF64;
            },
            [](std::string_view text) {
              return has_operation(text, "bitcast_convert", {"f64>) ->"}) ||
                     has_operation(text, "next_after", {"f64>"});
            },
            true},
    TpuRule{"float64-decomposition", Effect::kMayBeRefused,
            "A TPU may refuse to decompose a matrix in float64, so there the CPU does it.",
            "EnzymeAD/Enzyme-JAX#2126",
            [](const Operation& op) { return op.is(Prim::kCustomCall) && op.has_doubles(); },
            [](std::string_view text) { return has_operation(text, "custom_call", {"f64>"}); },
            true},
    TpuRule{"complex-reduction", Effect::kMayBeRefused,
            "A TPU may refuse to reduce complex numbers across devices.", "xla#26995",
            [](const Operation& op) {
              return op.is(Prim::kAllReduce, Prim::kReduceScatter) && is_complex(op.result().dtype);
            }},
    TpuRule{"64-bit-window", Effect::kMayBeRefused,
            "A sliding window over 64-bit numbers can overflow a TPU's vector memory.",
            "pytorch/xla#7145, pytorch/xla#9524",
            [](const Operation& op) {
              return op.is(Prim::kReduceWindow) && has_64_bit_result(op.node);
            }},
    TpuRule{"dilated-window", Effect::kMayBeRefused,
            "A TPU has no dilated window over several inputs, as in max pooling.",
            "jax, tests/lax_test.py, testReduceWindowVariadic",
            [](const Operation& op) {
              return op.is(Prim::kReduceWindow) && op.node.types.size() > 1 &&
                     Window::of(op.node).is_dilated();
            }},
    TpuRule{"select-and-scatter", Effect::kMayBeRefused,
            "On a TPU, the window of select_and_scatter must leave two axes alone.",
            "jax, jax/_src/internal_test_util/test_harnesses.py", nullptr,
            scatters_into_windows_of_most_axes},
    TpuRule{kArgumentsRule, Effect::kMayBeRefused,
            "A TPU may refuse a program with over 2,000 arguments.",
            "jax, jax/_src/dispatch.py; pytorch/xla#3920"},
    TpuRule{"bounded-size", Effect::kMayBeRefused,
            "A TPU may refuse a bounded dimension in an FFT, a solver or a custom call.",
            "xla, xla/service/dynamic_dimension_inference.cc", nullptr,
            [](std::string_view text) {
              return std::ranges::any_of(
                  Words{"stablehlo.fft", "cholesky", "triangular_solve", "custom_call"},
                  [&](auto name) { return has_operation(text, name, {"bounds"}); });
            }},
    TpuRule{"product-algorithm", Effect::kMayBeRefused,
            "A TPU's only algorithms for a product are 1, 3 and 6 passes in bfloat16.",
            "jax, tests/lax_test.py", nullptr, names_other_algorithm},

    TpuRule{"float64", Effect::kSlow,
            "A TPU emulates float64, slowly and with fewer digits. Use float32.",
            "torch_tpu's tests; jax#11831",
            [](const Operation& op) {
              return op.computes() && !op.is(Prim::kConvert) && op.has(DType::kF64);
            }},
    TpuRule{"sort-for-few", Effect::kSlow,
            "A whole sort gives a few elements. topk avoids that for types of up to 32 bits.",
            "torch_tpu, csrc/ops/topk/topk.cc", is_short_part_of_sort},
    TpuRule{"gather-by-element", Effect::kSlow,
            "A TPU gathers single elements slowly. Index whole rows if you can.",
            "pytorch/xla, torch_xla/csrc/data_ops.cpp",
            [](const Operation& op) {
              return op.is(Prim::kGather) && op.goes_by_element(op.result());
            }},
    TpuRule{"scatter-by-element", Effect::kSlow,
            "A TPU scatters single elements very slowly. Write whole rows, or use torch.where.",
            "vllm-project/vllm#15736; pytorch/xla, torch_xla/csrc/xla_lower_util.cpp",
            [](const Operation& op) {
              return op.is(Prim::kScatter) && op.goes_by_element(op.operand(2));
            }},
    TpuRule{"long-scan", Effect::kSlow,
            "A running sum of over 128 elements takes a TPU several passes: 3 times the best "
            "time, at 2,048.",
            "torch_tpu, csrc/ops/cumsum/cumsum.cc", is_long_scan},
    TpuRule{"random-bits", Effect::kSlow,
            "Random numbers come from Philox, which is the same on every platform and may be "
            "slower than a TPU's own generator.",
            "jax, jax/random.py",
            [](const Operation& op) {
              constexpr int64_t kManyDraws = 1 << 24;
              return op.is(Prim::kRandomBits) && op.node.types[1].elements() >= kManyDraws;
            }},

    TpuRule{"tile-padding", Effect::kWasteful,
            "Padded to tiles of 8 x 128, this tensor takes at least 4 times its size, unless XLA "
            "reorders its axes. Make the last axis long.",
            "xla, docs/errors/error_1000.md", stores_badly_tiled_result},

    TpuRule{"one-pass-product", Effect::kInexact,
            "At this precision, a TPU rounds a float32 product's operands to bfloat16.",
            "jax, jax/_src/lax/lax.py",
            [](const Operation& op) {
              return op.is(Prim::kDot, Prim::kConvolution) && op.operand(0).dtype == DType::kF32 &&
                     op.says("precision DEFAULT");
            }},
    TpuRule{"approximate-function", Effect::kInexact,
            "A TPU's float32 exp, log, powers and trigonometry may be off by 2e-4, and lgamma by "
            "1e-3.",
            "jax, tests/lax_test.py",
            [](const Operation& op) {
              using enum Prim;
              return op.is(kExp, kExpm1, kLog, kLog1p, kPower, kSin, kCos, kTan, kSinh, kTanh,
                           kAsin, kAcos, kAtan, kAtan2, kLgamma, kDigamma) &&
                     op.result().dtype == DType::kF32;
            }},
    TpuRule{"subnormal-constant", Effect::kInexact,
            "A TPU takes a float32 or bfloat16 constant below 1.2e-38 for zero.",
            "https://cloud.google.com/tpu/docs/bfloat16", is_subnormal_constant},
};
static_assert(kTpuRules.size() <= BrokenRules().size());

void check_operations(const Graph& graph, BrokenRules& broken) {
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < kTpuRules.size(); ++i) {
      const auto test = kTpuRules[i].in_operation;
      if (test != nullptr && test({graph, node})) broken.set(i);
    }
    for (const auto& region : node.regions) check_operations(*region, broken);
  }
}

}  // namespace

std::span<const TpuRule> tpu_rules() { return kTpuRules; }

BrokenRules rules_broken_by(const Graph& graph) {
  BrokenRules broken;
  check_operations(graph, broken);
  for (const Function* kernel : callees_of(graph)) {
    for (size_t i = 0; i < kTpuRules.size(); ++i) {
      const auto test = kTpuRules[i].in_kernel;
      if (test != nullptr && test(kernel->text)) broken.set(i);
    }
  }
  return broken;
}

BrokenRules rules_broken_by_arguments(size_t count) {
  const auto* rule = std::ranges::find(kTpuRules, kArgumentsRule, &TpuRule::name);
  return BrokenRules().set(rule - kTpuRules.begin(), count > kMaxProgramArguments);
}

}  // namespace torus::ir
