#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "ir/cpu_forms.h"
#include "ir/products.h"
#include "ir/tpu_rules.h"

namespace torus::ir {

struct Function;

/// A test that a fragment makes on the device, such as "each index is in range".
struct Check {
  ErrorKind kind = ErrorKind::kRuntime;
  /// `{}` stands for the offending value.
  std::string message;
};

/// The type of a fragment's last result, if it has checks: 0 or the number of the check that
/// failed (from 1), and the offending value.
inline Type status_type() { return {DType::kI64, {2}}; }

/// One op at one signature, printed as a StableHLO function. Programs are calls to fragments.
struct Fragment {
  /// Prints `graph`. The function takes the graph's parameters in order, and then its scalars.
  Fragment(std::string op_name, const Graph& graph, std::vector<Check> checks = {});

  /// `op_name` without its namespace.
  std::string_view short_name() const {
    return std::string_view(op_name).substr(op_name.rfind(':') + 1);
  }

  const std::string& text_in(Dialect dialect) const {
    return dialect == Dialect::kCpu && !cpu_text.empty() ? cpu_text : text;
  }

  std::string op_name;
  std::vector<TypeRef> parameters;
  std::vector<DType> scalars;
  /// Without the status.
  std::vector<TypeRef> results;
  std::vector<Check> checks;
  /// The function's text, from the parenthesis that follows its name.
  std::string text;
  /// Empty where it would be the same.
  std::string cpu_text;
  /// What the text calls.
  std::vector<const Function*> callees;
  int64_t operation_count = 0;
  /// Whether it holds a matrix product or a convolution, whose result XLA writes to memory anyway.
  bool heavy = false;
  /// Whether it writes into a part of a tensor.
  bool updates_slice = false;
  /// Kept if it may do so, or scatters, for `guard_partial_write`; and in a dry run, for estimates.
  std::shared_ptr<const Graph> graph;
  static inline std::atomic<bool> keeps_every_graph = false;
  BrokenRules broken_rules;
  /// For each of the first results, the parameter whose storage it replaces, or -1.
  std::vector<int32_t> overwrites;

  /// The call as its caller saw it, for explaining a recompile.
  std::vector<Type> operands;
  std::string arguments;
  /// What its sizes that change are padded to.
  Dims bounds;

  // For estimates of its cost.
  std::vector<Product> products;
  /// For a collective, the size of the group. Else 0.
  int64_t ranks = 0;

  uint64_t name_hash = 0;
  /// Equal for fragments that can stand in for each other, whatever their checks' messages.
  Digest digest;
};

using FragmentRef = std::shared_ptr<const Fragment>;

/// `a, b, c`
std::string comma_separated(const std::vector<std::string>& items);

}  // namespace torus::ir
