#pragma once

#include <string>
#include <vector>

#include "ir/fragment.h"

namespace torus::engine {

/// A program: which fragments are called, and how they are wired. It holds no data, so it is also
/// the key of the cache in memory.
///
/// A slot names a tensor: `n >= 0` is the nth result of all the steps, and `~n` is the nth input.
struct Plan {
  struct Input {
    /// A constant fill arrives as one scalar.
    bool fill = false;
    /// The output that takes over its buffer, or -1.
    int32_t donated_to = -1;
    bool operator==(const Input&) const = default;
  };

  std::vector<ir::FragmentRef> steps;
  /// The slots of each step's parameters, one step after another.
  std::vector<int32_t> operands;
  std::vector<Input> inputs;
  std::vector<int32_t> outputs;

  bool operator==(const Plan& other) const;
  uint64_t hash() const;

  /// How many steps have checks. Their statuses form one more output, if there are any.
  int64_t checked_steps() const;
  int64_t operation_count() const;

  /// The module's `main` takes the inputs, and then each step's scalars.
  std::string stablehlo() const;
};

}  // namespace torus::engine
