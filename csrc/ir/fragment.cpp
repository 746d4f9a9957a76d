#include "ir/fragment.h"

#include <algorithm>

#include "ir/fences.h"
#include "ir/function.h"
#include "ir/windows.h"

namespace torus::ir {
namespace {

// Prints MLIR's generic form, which changes less between versions than each op's own syntax.
class Printer {
 public:
  Printer(const Graph& graph, std::string prefix) : graph_(graph), prefix_(std::move(prefix)) {}

  std::string arguments() const {
    std::vector<std::string> items;
    for (const Prim wanted : {Prim::kParameter, Prim::kScalar}) {
      for (int32_t i = 0; i < size(); ++i) {
        if (graph_.nodes[i].prim != wanted) continue;
        items.push_back(str(name({i, 0}), ": ", graph_.type_of({i, 0})));
      }
    }
    return comma_separated(items);
  }

  std::string types(const std::vector<Use>& uses) const {
    std::vector<std::string> items;
    items.reserve(uses.size());
    for (const Use use : uses) items.push_back(str(graph_.type_of(use)));
    return comma_separated(items);
  }

  std::string body(const std::string& indent, std::string_view terminator) const {
    std::string text;
    for (int32_t i = 0; i < size(); ++i) {
      if (graph_.nodes[i].prim < Prim::kParameter) text += indent + operation(i, indent);
    }
    return text + str(indent, '"', terminator, "\"(", names(graph_.results), ") : (",
                      types(graph_.results), ") -> ()\n");
  }

 private:
  int32_t size() const { return static_cast<int32_t>(graph_.nodes.size()); }

  std::string name(Use use) const {
    const bool several = graph_.nodes[use.node].types.size() > 1;
    return prefix_ + std::to_string(use.node) + (several ? "_" + std::to_string(use.result) : "");
  }

  std::string names(const std::vector<Use>& uses) const {
    std::vector<std::string> items;
    items.reserve(uses.size());
    for (const Use use : uses) items.push_back(name(use));
    return comma_separated(items);
  }

  std::string operation(int32_t index, const std::string& indent) const {
    const Node& node = graph_.nodes[index];
    std::vector<Use> results(node.types.size());
    for (size_t i = 0; i < results.size(); ++i) results[i] = {index, static_cast<int32_t>(i)};

    std::string text =
        str(names(results), " = \"", name_of(node.prim), "\"(", names(node.operands), ")");
    std::vector<std::string> regions;
    for (const auto& region : node.regions) {
      const Printer inner(*region, prefix_ + "r");
      regions.push_back(str("{\n", indent, "^body(", inner.arguments(), "):\n",
                            inner.body(indent + "  ", "stablehlo.return"), indent, "}"));
    }
    if (!regions.empty()) text += " (" + comma_separated(regions) + ")";
    if (!node.attributes.empty()) text += " {" + node.attributes + "}";
    return text + str(" : (", types(node.operands), ") -> (", types(results), ")\n");
  }

  const Graph& graph_;
  std::string prefix_;
};

std::string function_text(const Graph& graph) {
  const Graph printed = fenced(graph);
  const Printer printer(printed, "%v");
  return str("(", printer.arguments(), ") -> (", printer.types(printed.results), ") {\n",
             printer.body("  ", "func.return"), "}\n");
}

}  // namespace

Fragment::Fragment(std::string name, const Graph& graph, std::vector<Check> tests)
    : op_name(std::move(name)),
      checks(std::move(tests)),
      callees(callees_of(graph)),
      products(products_in(graph)),
      name_hash(mix(1, op_name)) {
  for (const Node& node : graph.nodes) {
    if (node.prim == Prim::kParameter) {
      parameters.push_back(std::make_shared<const Type>(node.types[0]));
    } else if (node.prim == Prim::kScalar) {
      scalars.push_back(node.types[0].dtype);
    } else {
      ++operation_count;
    }
    updates_slice = updates_slice || node.prim == Prim::kDynamicUpdateSlice;
    heavy = heavy || node.prim == Prim::kDot || node.prim == Prim::kConvolution;
  }
  if (keeps_every_graph || updates_slice ||
      std::ranges::count(graph.nodes, Prim::kScatter, &Node::prim) > 0) {
    this->graph = std::make_shared<const Graph>(graph);
  }
  for (const Use result : graph.results) {
    results.push_back(std::make_shared<const Type>(graph.type_of(result)));
  }
  if (!checks.empty()) results.pop_back();

  const Graph plain = with_plain_windows(graph);
  broken_rules = rules_broken_by(plain);
  text = function_text(plain);
  if (const std::optional<Graph> faster = with_cpu_forms(plain)) cpu_text = function_text(*faster);

  digest = Digest::of(str(op_name, parameters.size(), ' ', checks.size(), text));
}

std::string comma_separated(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) {
    if (&item != items.data()) text += ", ";
    text += item;
  }
  return text;
}

}  // namespace torus::ir
