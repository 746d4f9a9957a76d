#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "ir/graph.h"

namespace torus::ir {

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

  std::string op_name;
  std::vector<TypeRef> parameters;
  std::vector<DType> scalars;
  /// Without the status.
  std::vector<TypeRef> results;
  std::vector<Check> checks;
  /// The function's text, from the parenthesis that follows its name.
  std::string text;
  int64_t operation_count = 0;
  /// Whether it holds a matrix product or a convolution, whose result XLA writes to memory anyway.
  bool heavy = false;
  /// The parameter whose storage the first result replaces, or -1.
  int32_t overwrites = -1;

  uint64_t name_hash = 0;
  /// Equal for fragments that can stand in for each other.
  Digest digest;
};

using FragmentRef = std::shared_ptr<const Fragment>;

/// `a, b, c`
std::string comma_separated(const std::vector<std::string>& items);

}  // namespace torus::ir
