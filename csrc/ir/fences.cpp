#include "ir/fences.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "ir/math.h"

namespace torus::ir {
namespace {

/// What a value depends on. Each kind includes those before it.
enum class Dependence : uint8_t { kConstants, kScalars, kTensors };

/// Whether `node` ends in arithmetic that a compiler could merge with what follows.
bool is_open_ended(const Graph& graph, const Node& node) {
  using enum Prim;
  const auto operand = [&] { return graph.type_of(node.operands[0]); };
  switch (node.prim) {
    case kAcos:
    case kAcosh:
    case kAsin:
    case kAsinh:
    case kAtan:
    case kAtan2:
    case kAtanh:
    case kCos:
    case kDigamma:
    case kDivide:
    case kErf:
    case kErfc:
    case kErfInv:
    case kExp:
    case kExpm1:
    case kLgamma:
    case kLog:
    case kLog1p:
    case kMultiply:
    case kPower:
    case kRsqrt:
    case kSin:
    case kSinh:
    case kSqrt:
    case kTan:
    case kTanh:
      return true;
    case kAbs:
      return is_complex(operand().dtype);
    case kConvert:  // A product with a converted mask would become a select, which drops NaN.
      return !is_inexact(operand().dtype);
    case kDot:  // An outer product becomes a plain one.
      return operand().dims.back() == 1;
    case kReduce:
      return std::ranges::count(node.regions[0]->nodes, kMultiply, &Node::prim) > 0;
    default:
      return false;
  }
}

/// Whether a constant in this place would be regrouped with another, or inverted.
bool must_hide_constant(Prim prim, size_t position) {
  return prim == Prim::kAdd || prim == Prim::kSubtract || (prim == Prim::kDivide && position == 1);
}

/// Whether this operand may be read while another is written in place.
bool is_read_during_write(Prim prim, size_t position) {
  if (prim == Prim::kCall) return true;
  return (prim == Prim::kDynamicUpdateSlice || prim == Prim::kScatter) && position > 0;
}

/// Whether XLA's result can differ between the vector and the scalar form of a loop. Alone in its
/// loop, it gets the same form whatever is around it.
bool needs_own_loop(Prim prim) {
  return prim == Prim::kDigamma || prim == Prim::kErfInv || prim == Prim::kLgamma;
}

/// LLVM folds a NaN that it can see into what follows, and `exp` of it then writes nothing.
bool is_nan_constant(const Node& node) {
  if (node.prim != Prim::kConstant || !is_float(node.types[0].dtype)) return false;
  return std::ranges::any_of(node.lists[0], [&](int64_t bits) {
    // Narrower constants are converted from float32.
    return node.types[0].dtype == DType::kF64
               ? std::isnan(std::bit_cast<double>(bits))
               : std::isnan(std::bit_cast<float>(static_cast<int32_t>(bits)));
  });
}

class Fencer {
 public:
  explicit Fencer(const Graph& graph)
      : graph_(graph),
        gives_mask_(!graph.results.empty() &&
                    graph.type_of(graph.results[0]).dtype == DType::kBool) {}

  Graph run() {
    for (const Node& node : graph_.nodes) {
      dependences_.push_back(dependence_of(node));
      made_.push_back(copy(node));
      for (Value& result : made_.back()) {
        if (node.prim == Prim::kCall || needs_own_loop(node.prim) || is_nan_constant(node)) {
          result = unary(Prim::kBarrier, result);
        } else if (is_open_ended(graph_, node)) {
          result = pinned(result);
        }
      }
    }
    // The compiler would work out a function of a constant result itself, with other roundings.
    Values results;
    for (const Use use : graph_.results) results.push_back(pinned_if_constant(use));
    return builder_.finish(results, /*keep_parameters=*/true);
  }

 private:
  Dependence dependence_of(const Node& node) const {
    if (node.prim == Prim::kParameter) return Dependence::kTensors;
    const bool hidden = node.prim == Prim::kScalar || is_open_ended(graph_, node);
    Dependence most = hidden ? Dependence::kScalars : Dependence::kConstants;
    for (const Use use : node.operands) most = std::max(most, dependences_[use.node]);
    return most;
  }

  Values copy(const Node& node) {
    if (node.prim == Prim::kParameter) return {builder_.parameter(node.types[0], 0)};
    if (node.prim == Prim::kScalar) return {builder_.scalar(node.types[0].dtype, {})};
    Values operands;
    for (const Use use : node.operands) {
      const size_t position = operands.size();
      Value operand = must_hide_constant(node.prim, position) ? pinned_if_constant(use) : made(use);
      if (needs_own_loop(node.prim) || (is_read_during_write(node.prim, position) &&
                                        dependences_[use.node] == Dependence::kTensors)) {
        operand = unary(Prim::kBarrier, operand);
      }
      // A later select of the same two operands would become a maximum, which flushes denormals.
      if (node.prim == Prim::kCompare && position == 0 && gives_mask_) operand = pinned(operand);
      operands.push_back(operand);
    }
    Regions regions = node.regions;
    // The other regions are of scalars, and compilers recognize them by their exact form.
    if (node.prim == Prim::kWhile) regions[1] = std::make_shared<const Graph>(fenced(*regions[1]));
    return builder_.add(node.prim, node.types, operands, node.attributes, std::move(regions));
  }

  Value made(Use use) const { return made_[use.node][use.result]; }

  Value pinned_if_constant(Use use) {
    return dependences_[use.node] == Dependence::kConstants ? pinned(made(use)) : made(use);
  }

  Value pinned(Value x) {
    // Nothing is computed in the 8-bit floats. Adding -0 would not do: XLA turns 0 + y into y.
    return x.dtype() < DType::kF16 ? x : x - hidden_zero(x.dtype());
  }

  Value hidden_zero(DType dtype) {
    Value& zero = zeros_[dtype];
    if (zero) return zero;
    if (is_complex(dtype)) {
      const Value part = hidden_zero(real_type(dtype));
      return zero = complex(part, part);
    }
    return zero = unary(Prim::kBarrier, builder_.constant(dtype, 0));
  }

  const Graph& graph_;
  const bool gives_mask_;
  Builder builder_;
  std::vector<Values> made_;
  std::vector<Dependence> dependences_;
  std::map<DType, Value> zeros_;
};

}  // namespace

Graph fenced(const Graph& graph) { return Fencer(graph).run(); }

}  // namespace torus::ir
