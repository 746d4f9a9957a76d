#pragma once

#include "ir/builder.h"

namespace torus::ir {

/// The results of `graph`, with `make` giving those of each node from its new operands.
template <class Make>
Values rebuilt(const Graph& graph, const Make& make) {
  std::vector<Values> made;
  const auto values_of = [&](const std::vector<Use>& uses) {
    Values values;
    for (const Use use : uses) values.push_back(made[use.node][use.result]);
    return values;
  };
  for (const Node& node : graph.nodes) made.push_back(make(node, values_of(node.operands)));
  return values_of(graph.results);
}

/// Other results for a node, from its new operands. Empty leaves the node as it is.
using Rewriter = Values (*)(const Node& node, const Values& operands);

/// `graph` with `rewrite` applied to each operation, in its loops too. Empty if nothing changes.
std::optional<Graph> rewritten(const Graph& graph, Rewriter rewrite);

}  // namespace torus::ir
