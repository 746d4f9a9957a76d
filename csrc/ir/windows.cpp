#include "ir/windows.h"

#include <algorithm>

#include "ir/reduce.h"
#include "ir/rewrite.h"
#include "ir/shape.h"

namespace torus::ir {
namespace {

bool needs_rewriting(const Node& node) {
  if (node.prim == Prim::kWhile)
    return std::ranges::any_of(node.regions[1]->nodes, needs_rewriting);
  return node.prim == Prim::kReduceWindow &&
         (has_64_bit_result(node) || (node.types.size() > 1 && Window::of(node).is_dilated()));
}

/// A function of scalars, at each position of `arguments`.
Values elementwise(const Graph& body, const Values& arguments) {
  Builder& builder = arguments[0].builder();
  const Dims& dims = arguments[0].dims();
  auto argument = arguments.begin();
  return rebuilt(body, [&](const Node& node, const Values& operands) -> Values {
    if (node.prim == Prim::kParameter) return {*argument++};
    const Type type{node.types[0].dtype, operands.empty() ? Dims() : dims};
    return {
        broadcast_to(builder.add(node.prim, type, operands, node.attributes, node.lists), dims)};
  });
}

Values by_taps(const Node& node, const Values& inputs, const Values& initial, const Body& body) {
  const Window window = Window::of(node);
  const Dims& dims = node.types[0].dims;
  Values padded;
  Values totals;
  for (size_t i = 0; i < inputs.size(); ++i) {
    padded.push_back(pad(inputs[i], initial[i], window.low, window.high));
    totals.push_back(broadcast_to(initial[i], dims));
  }
  for (int64_t tap = 0; tap < product(window.sizes); ++tap) {
    Dims starts(dims.size());
    int64_t rest = tap;
    for (size_t axis = dims.size(); axis-- > 0; rest /= window.sizes[axis]) {
      starts[axis] = rest % window.sizes[axis] * window.dilations[axis];
    }
    for (const Value& input : padded) totals.push_back(slice(input, starts, dims, window.strides));
    totals = body(totals);
  }
  return totals;
}

/// Empty if there would be too many operations.
Values plain_window(const Node& node, const Values& operands) {
  constexpr int64_t kMostTaps = 128;
  if (!needs_rewriting(node)) return {};
  const auto split = operands.begin() + std::ssize(node.types);
  const Values inputs(operands.begin(), split);
  const Values initial(split, operands.end());
  const auto body = [&](const Values& pairs) { return elementwise(*node.regions[0], pairs); };
  const Window window = Window::of(node);
  if (const auto axis = window.scanned_axis(inputs[0].dims())) {
    return scan(inputs, initial, *axis, body);
  }
  return product(window.sizes) <= kMostTaps ? by_taps(node, inputs, initial, body) : Values();
}

}  // namespace

Graph with_plain_windows(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes, needs_rewriting)) return graph;
  return rewritten(graph, plain_window).value_or(graph);
}

}  // namespace torus::ir
