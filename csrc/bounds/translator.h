#pragma once

// The second half of padding a graph. Each value is built in the shape that its user asks for.
// Padding may hold anything, so a primitive that combines elements hides it first.

#include "bounds/layouts.h"
#include "bounds/places.h"

namespace torus::bounds {

class Translator {
 public:
  /// A parameter of the new graph. A fill is a scalar.
  struct Argument {
    ir::Value value;
    Shape shape;
  };

  Translator(const ir::Graph& graph, const Layouts& layouts, const std::vector<Argument>& arguments,
             ir::Builder& builder, Places& places, Judge& judge);

  /// What `use` is in the old graph, laid out as `shape`.
  ir::Value get(ir::Use use, const Shape& shape);

 private:
  /// The results of a node, and the shape of each.
  using Built = std::vector<Argument>;
  struct Request {
    const ir::Node& node;
    const Layouts::Verdict& verdict;
    Shape shape;

    const Dims& dims() const { return node.types[0].dims; }
    int64_t rank() const { return std::ssize(dims()); }
  };

  Built build(int32_t index, const Shape& wanted);
  ir::Value operand(const ir::Node& node, size_t index, const Shape& shape) {
    return get(node.operands[index], shape);
  }
  const Shape& natural(const ir::Node& node, size_t operand) const {
    return layouts_[node.operands[operand]];
  }
  Axis compact_axis(const ir::Node& node, size_t operand, int64_t axis) {
    return compacted(natural(node, operand)[axis], judge_);
  }
  /// The same node over other operands.
  ir::Values copy(const Request& request, const ir::Values& operands);
  /// Has the result's `axis` made as one factor, if it was asked for as several.
  void compact_result(Request& request, int64_t axis);
  /// The scalar `start`, limited as XLA would for a part of `part` elements in `whole`.
  ir::Value clamped(ir::Value start, const Axis& whole, const Axis& part);

  // In moves.cpp. Each may change `request.shape` to the shape that it builds.
  ir::Value broadcast(Request& request);
  ir::Value reshape(Request& request);
  ir::Value slice(Request& request);
  ir::Value update(Request& request);
  ir::Value concatenation(Request& request);
  ir::Value padding(Request& request);
  ir::Value reversal(Request& request);
  ir::Value gather(Request& request);
  ir::Value scatter(Request& request);

  // In reductions.cpp.
  ir::Values reduction(Request& request);
  ir::Values windows(Request& request);
  ir::Values sort(Request& request);
  ir::Values top_k(Request& request);
  ir::Value dot(Request& request);
  ir::Value convolution(Request& request);

  ir::Values same_shape(Request& request);
  ir::Value batched(Request& request);
  Built exact(const Request& request);
  Built random_bits(const Request& request);
  Built loop(const Request& request);

  const ir::Graph& graph_;
  const Layouts& layouts_;
  ir::Builder& builder_;
  Places& places_;
  Judge& judge_;
  /// For each node, what has been built of it, by the shape that was asked for.
  std::vector<std::vector<std::pair<Shape, Built>>> built_;
  std::map<int32_t, Argument> arguments_;
};

}  // namespace torus::bounds
