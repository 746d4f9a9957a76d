#pragma once

#include <string>
#include <vector>

#include "engine/site.h"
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

    bool is_donated() const { return donated_to >= 0; }
    bool operator==(const Input&) const = default;
  };

  /// As in `Op`, by slots.
  struct Write {
    int32_t result = 0;
    int32_t old = 0;
    TypeRef old_type;
    /// Whether it depends on every check before it in this program.
    bool follows = false;
    bool operator==(const Write& other) const {
      return result == other.result && old == other.old && follows == other.follows &&
             *old_type == *other.old_type;
    }
  };

  std::vector<ir::FragmentRef> steps;
  /// The slots of each step's parameters, one step after another.
  std::vector<int32_t> operands;
  std::vector<Input> inputs;
  std::vector<int32_t> outputs;
  /// In the order of their results.
  std::vector<Write> writes;
  /// As in `Region` and `Joint`.
  std::string options;

  /// One call of `fragment`, with an input for each parameter and an output for each result.
  static Plan of(ir::FragmentRef fragment, std::string options = {});

  bool operator==(const Plan& other) const;
  uint64_t hash() const;
  /// For telling plans apart where they cannot be compared, as between ranks.
  Digest digest() const;

  /// How many steps have checks. Their statuses form one more output, if there are any.
  int64_t checked_steps() const;
  int64_t operation_count() const;
  size_t argument_count() const;
  /// For profiles, such as `LlamaMLP.forward_mm_3fa2`. `sites` are those of the steps.
  std::string name(const std::vector<Site>& sites) const;

  /// The module's `main` takes the inputs, and then each step's scalars.
  ///
  /// Given the steps' `sites`, it also has their functions and lines, and the program's name.
  std::string stablehlo(ir::Dialect dialect, const std::vector<Site>& sites = {}) const;
  /// What that text needs, followed by `options`.
  std::string options_in(ir::Dialect dialect) const;
};

/// The step with the most arithmetic in its products, or else with the largest results.
size_t costliest_of(const std::vector<ir::FragmentRef>& steps);

}  // namespace torus::engine
