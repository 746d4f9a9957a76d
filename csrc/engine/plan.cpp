#include "engine/plan.h"

#include <algorithm>
#include <map>

namespace torus::engine {
namespace {

// Names and types side by side, as MLIR lists them.
struct Tensors {
  std::vector<std::string> names;
  std::vector<std::string> types;

  void add(std::string name, std::string type) {
    names.push_back(std::move(name));
    types.push_back(std::move(type));
  }
  std::string name_list() const { return ir::comma_separated(names); }
  std::string type_list() const { return "(" + ir::comma_separated(types) + ")"; }
};

class ModulePrinter {
 public:
  explicit ModulePrinter(const Plan& plan) : plan_(plan), arguments_(plan.inputs.size()) {}

  std::string print() {
    const int32_t* operands = plan_.operands.data();
    for (const ir::FragmentRef& step : plan_.steps) {
      call(*step, operands);
      operands += step->parameters.size();
    }

    Tensors returned;
    for (const int32_t slot : plan_.outputs)
      returned.add(results_.names[slot], results_.types[slot]);
    if (!statuses_.names.empty()) {
      returned.add("%status", str(Type{DType::kI64, {2 * plan_.checked_steps()}}));
      body_ += str("  %status = \"stablehlo.concatenate\"(", statuses_.name_list(),
                   ") {dimension = 0 : i64} : ", statuses_.type_list(), " -> ",
                   returned.types.back(), "\n");
    }
    return str("module @torus {\nfunc.func @main(", ir::comma_separated(arguments_), ") -> ",
               returned.type_list(), " {\n", body_, "  \"func.return\"(", returned.name_list(),
               ") : ", returned.type_list(), " -> ()\n}\n", functions_, "}\n");
  }

 private:
  void call(const ir::Fragment& fragment, const int32_t* slots) {
    Tensors operands;
    for (const TypeRef& type : fragment.parameters) {
      const int32_t slot = *slots++;
      operands.add(slot >= 0 ? results_.names[slot] : input(~slot, *type), str(*type));
    }
    for (const DType dtype : fragment.scalars) {
      operands.add(str("%arg", arguments_.size()), str(Type{dtype, {}}));
      arguments_.push_back(operands.names.back() + ": " + operands.types.back());
    }

    Tensors made;
    for (const TypeRef& type : fragment.results) {
      made.add(str("%r", results_.names.size()), str(*type));
      results_.add(made.names.back(), made.types.back());
    }
    if (!fragment.checks.empty()) {
      made.add(str("%status", statuses_.names.size()), str(ir::status_type()));
      statuses_.add(made.names.back(), made.types.back());
    }
    body_ +=
        str("  ", made.name_list(), " = func.call @", function(fragment), "(", operands.name_list(),
            ") : ", operands.type_list(), " -> ", made.type_list(), "\n");
  }

  // Declares an input at its first use, which is where its type becomes known.
  std::string input(int32_t index, const Type& type) {
    const Plan::Input& input = plan_.inputs[index];
    const std::string argument = str("%arg", index);
    const std::string name = input.fill ? str("%fill", index) : argument;
    if (!arguments_[index].empty()) return name;

    const Type given = input.fill ? Type{type.dtype, {}} : type;
    arguments_[index] = str(argument, ": ", given);
    if (input.donated_to >= 0) {
      arguments_[index] += str(" {tf.aliasing_output = ", input.donated_to, " : i32}");
    }
    if (input.fill) {
      body_ += str("  ", name, " = \"stablehlo.broadcast_in_dim\"(", argument,
                   ") {broadcast_dimensions = array<i64>} : (", given, ") -> ", type, "\n");
    }
    return name;
  }

  std::string function(const ir::Fragment& fragment) {
    const std::string_view op = fragment.op_name;
    const auto [entry, added] = function_names_.try_emplace(
        fragment.digest.hex(), str(op.substr(op.rfind(':') + 1), "_", function_names_.size()));
    if (added) functions_ += "func.func private @" + entry->second + fragment.text;
    return entry->second;
  }

  const Plan& plan_;
  std::vector<std::string> arguments_;
  Tensors results_;
  Tensors statuses_;
  std::string body_;
  std::string functions_;
  std::map<std::string, std::string> function_names_;
};

}  // namespace

bool Plan::operator==(const Plan& other) const {
  const auto same = [](const ir::FragmentRef& a, const ir::FragmentRef& b) {
    return a == b || a->digest == b->digest;
  };
  return operands == other.operands && inputs == other.inputs && outputs == other.outputs &&
         std::ranges::equal(steps, other.steps, same);
}

uint64_t Plan::hash() const {
  uint64_t state = 0;
  for (const ir::FragmentRef& step : steps) state = mix(state, step->digest.low);
  for (const int32_t slot : operands) state = mix(state, slot);
  for (const int32_t slot : outputs) state = mix(state, slot);
  for (const Input& input : inputs) state = mix(state, input.fill ? -2 : input.donated_to);
  return state;
}

int64_t Plan::checked_steps() const {
  return std::ranges::count_if(steps, [](const auto& step) { return !step->checks.empty(); });
}

int64_t Plan::operation_count() const {
  int64_t count = std::ranges::count_if(inputs, &Input::fill);
  for (const ir::FragmentRef& step : steps) count += step->operation_count;
  return count;
}

std::string Plan::stablehlo() const { return ModulePrinter(*this).print(); }

}  // namespace torus::engine
