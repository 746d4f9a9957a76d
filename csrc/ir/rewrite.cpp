#include "ir/rewrite.h"

namespace torus::ir {

std::optional<Graph> rewritten(const Graph& graph, Rewriter rewrite) {
  Builder builder;
  bool has_changed = false;
  const Values results = rebuilt(graph, [&](const Node& node, const Values& operands) -> Values {
    if (node.prim == Prim::kParameter) return {builder.parameter(node.types[0], node.source.index)};
    if (node.prim == Prim::kScalar) return {builder.scalar(node.types[0].dtype, node.source)};
    Regions regions = node.regions;
    if (node.prim != Prim::kWhile) {
      if (Values others = rewrite(node, operands); !others.empty()) {
        has_changed = true;
        return others;
      }
    } else if (std::optional<Graph> body = rewritten(*regions[1], rewrite)) {
      has_changed = true;
      regions[1] = std::make_shared<const Graph>(std::move(*body));
    }
    return builder.add(node.prim, node.types, operands, node.attributes, regions, node.lists);
  });
  if (!has_changed) return std::nullopt;
  return builder.finish(results, /*keep_parameters=*/true);
}

}  // namespace torus::ir
