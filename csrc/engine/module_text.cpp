// A plan as a StableHLO module.

#include <algorithm>
#include <map>
#include <set>

#include "engine/guards.h"
#include "engine/plan.h"
#include "ir/function.h"
#include "ir/guard.h"

namespace torus::engine {
namespace {

constexpr const char* kBoolean = "tensor<i1>";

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

/// A string of MLIR's, whatever is in `text`.
std::string string_literal(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string literal = "\"";
  for (const unsigned char c : text) {
    if (c >= ' ' && c <= '~' && c != '"' && c != '\\') {
      literal += static_cast<char>(c);
    } else {
      literal += {'\\', kDigits[c >> 4], kDigits[c & 15]};
    }
  }
  return literal + '"';
}

// XProf takes the parts between slashes for scopes.
std::string location_of(const ir::Fragment& step, Site site) {
  const Site::Location& where = site.location();
  const std::string scope = str(site.backward ? "backward/" : "", where.function,
                                where.function.empty() ? "" : "/", step.short_name());
  return str(" loc(", string_literal(scope), "(", string_literal(where.file), ":", where.line,
             ":0))");
}

class ModulePrinter {
 public:
  ModulePrinter(const Plan& plan, ir::Dialect dialect, const std::vector<Site>& sites)
      : plan_(plan), dialect_(dialect), sites_(sites), arguments_(plan.inputs.size()) {}

  std::string print() {
    const int32_t* operands = plan_.operands.data();
    const std::vector<std::vector<Guard>> guards = guards_of(plan_);
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      if (guards[i].empty()) {
        call(i, *plan_.steps[i], operands);
      } else {
        call_guarded(i, guards[i], operands);
      }
      operands += plan_.steps[i]->parameters.size();
    }
    // What is overwritten whole is an input all the same, whose buffer can be taken.
    for (const Plan::Write& write : plan_.writes) {
      if (write.old < 0) declare(~write.old, *write.old_type);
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
    return str("module @", sites_.empty() ? "torus" : plan_.name(sites_), " {\nfunc.func @main(",
               ir::comma_separated(arguments_), ") -> ", returned.type_list(), " {\n", body_,
               "  \"func.return\"(", returned.name_list(), ") : ", returned.type_list(),
               " -> ()\n}\n", functions_, "}\n");
  }

 private:
  /// `condition`, if any, is the fragment's last scalar.
  void call(size_t step, const ir::Fragment& fragment, const int32_t* slots,
            const std::string& condition = {}) {
    Tensors operands;
    for (const TypeRef& type : fragment.parameters) {
      const int32_t slot = *slots++;
      operands.add(slot >= 0 ? results_.names[slot] : input(~slot, *type), str(*type));
    }
    for (const DType dtype : plan_.steps[step]->scalars) {
      operands.add(str("%arg", arguments_.size()), str(Type{dtype, {}}));
      arguments_.push_back(operands.names.back() + ": " + operands.types.back());
    }
    if (!condition.empty()) operands.add(condition, kBoolean);

    Tensors made;
    for (const TypeRef& type : fragment.results) {
      made.add(str("%r", results_.names.size()), str(*type));
      results_.add(made.names.back(), made.types.back());
    }
    if (!fragment.checks.empty()) {
      made.add(str("%status", statuses_.names.size()), str(ir::status_type()));
      statuses_.add(made.names.back(), made.types.back());
      status_of_step_[step] = made.names.back();
    }
    body_ += str("  ", made.name_list(), " = func.call @", function(fragment), "(",
                 operands.name_list(), ") : ", operands.type_list(), " -> ", made.type_list(),
                 sites_.empty() ? "" : location_of(fragment, sites_[step]), "\n");
  }

  void call_guarded(size_t step, const std::vector<Guard>& guards, const int32_t* slots) {
    const ir::Fragment& fragment = *plan_.steps[step];
    const Plan::Write& first = *guards[0].write;
    const size_t parameter =
        std::find(slots, slots + fragment.parameters.size(), first.old) - slots;
    if (guards.size() == 1 && first.result == std::ssize(results_.names) &&
        parameter < fragment.parameters.size()) {
      if (const ir::FragmentRef guarded = ir::guard_partial_write(fragment, parameter)) {
        std::set<size_t> earlier = guards[0].checks;
        earlier.erase(step);
        return call(step, *guarded, slots, all_passed(earlier));
      }
    }
    call(step, fragment, slots);
    for (const auto& [write, checks] : guards) {
      const std::string type = results_.types[write->result];
      const std::string given =
          write->old >= 0 ? results_.names[write->old] : input(~write->old, *write->old_type);
      const std::string old = emit("reshape", given, "", str(*write->old_type), type);
      std::string& result = results_.names[write->result];
      result = emit("select", str(all_passed(checks), ", ", result, ", ", old), "",
                    str(kBoolean, ", ", type, ", ", type), type);
    }
  }

  /// A boolean that tells whether the checks of these steps passed.
  std::string all_passed(std::set<size_t> steps) {
    if (const auto found = conditions_.find(steps); found != conditions_.end())
      return found->second;
    std::string& name = conditions_[steps];
    if (steps.empty())
      return name = emit("constant", "", str("value = dense<true> : ", kBoolean), "", kBoolean);

    const std::string status = status_of_step_.at(steps.extract(std::prev(steps.end())).value());
    const std::string word = "tensor<i64>";
    const std::string first = emit("slice", status,
                                   "start_indices = array<i64: 0>, limit_indices = array<i64: 1>, "
                                   "strides = array<i64: 1>",
                                   str(ir::status_type()), "tensor<1xi64>");
    const std::string number = emit("reshape", first, "", "tensor<1xi64>", word);
    const std::string passed =
        emit("not", emit("convert", number, "", word, kBoolean), "", kBoolean, kBoolean);
    return name = emit("and", str(all_passed(std::move(steps)), ", ", passed), "",
                       str(kBoolean, ", ", kBoolean), kBoolean);
  }

  /// Adds one operation to `main`, and returns the name of its result.
  std::string emit(std::string_view operation, const std::string& operands,
                   const std::string& attributes, const std::string& operand_types,
                   const std::string& type) {
    std::string name = str("%g", emitted_++);
    body_ += str("  ", name, " = \"stablehlo.", operation, "\"(", operands, ") {", attributes,
                 "} : (", operand_types, ") -> ", type, "\n");
    return name;
  }

  // An input is declared at its use, which is where its type becomes known.
  void declare(int32_t index, const Type& type) {
    const Plan::Input& input = plan_.inputs[index];
    arguments_[index] = str("%arg", index, ": ", input.fill ? Type{type.dtype, {}} : type);
    if (input.is_donated()) {
      arguments_[index] += str(" {tf.aliasing_output = ", input.donated_to, " : i32}");
    }
  }

  std::string input(int32_t index, const Type& type) {
    declare(index, type);
    std::string argument = str("%arg", index);
    if (!plan_.inputs[index].fill) return argument;

    // Padded and unpadded ops take one fill in different shapes.
    const auto [entry, added] = fills_.try_emplace({index, type.dims}, str("%fill", fills_.size()));
    if (added) {
      body_ += str("  ", entry->second, " = \"stablehlo.broadcast_in_dim\"(", argument,
                   ") {broadcast_dimensions = array<i64>} : (", Type{type.dtype, {}}, ") -> ", type,
                   "\n");
    }
    return entry->second;
  }

  std::string function(const ir::Fragment& fragment) {
    const auto [entry, added] = function_names_.try_emplace(
        fragment.digest.hex(), str(fragment.short_name(), "_", function_names_.size()));
    if (added) functions_ += "func.func private @" + entry->second + fragment.text_in(dialect_);
    for (const ir::Function* callee : fragment.callees) {
      if (callees_.insert(callee).second) functions_ += callee->text + "\n";
    }
    return entry->second;
  }

  const Plan& plan_;
  ir::Dialect dialect_;
  const std::vector<Site>& sites_;
  std::vector<std::string> arguments_;
  Tensors results_;
  Tensors statuses_;
  std::map<size_t, std::string> status_of_step_;
  std::map<std::set<size_t>, std::string> conditions_;
  size_t emitted_ = 0;
  std::string body_;
  std::string functions_;
  std::map<std::string, std::string> function_names_;
  std::set<const ir::Function*> callees_;
  std::map<std::pair<int32_t, Dims>, std::string> fills_;
};

}  // namespace

std::string Plan::stablehlo(ir::Dialect dialect, const std::vector<Site>& sites) const {
  return ModulePrinter(*this, dialect, sites).print();
}

}  // namespace torus::engine
