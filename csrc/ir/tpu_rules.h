#pragma once

// What the TPU's compiler is known to refuse, or to run badly. It is no compiler: a program that
// breaks none of these may still be refused.

#include <bitset>
#include <span>

#include "ir/graph.h"

namespace torus::ir {

/// JAX passes more than this many as one tuple, since a TPU refuses some thousands.
constexpr size_t kMaxProgramArguments = 2000;

struct TpuRule {
  enum class Effect : uint8_t {
    kRefused,       ///< The only kind that is an error. The others are warnings.
    kMayBeRefused,  ///< By reports that may be stale, or for some shapes.
    kSlow,
    kWasteful,
    kInexact,
  };
  struct Operation;

  std::string_view name;
  Effect effect = Effect::kRefused;
  std::string_view text;
  std::string_view source;
  bool (*in_operation)(const Operation&) = nullptr;
  /// For the StableHLO of a user's kernel, which has forms that no graph has.
  bool (*in_kernel)(std::string_view) = nullptr;
  /// Whether an op that breaks it is moved to the CPU, where the device is a TPU.
  bool needs_host = false;
};

std::span<const TpuRule> tpu_rules();

/// A bit for each of `tpu_rules()`.
using BrokenRules = std::bitset<32>;

/// In its loops and in the kernels that it calls too.
BrokenRules rules_broken_by(const Graph& graph);
BrokenRules rules_broken_by_arguments(size_t count);

/// The first of `broken` that `wanted` holds for, or null.
template <class Predicate>
const TpuRule* find_rule(BrokenRules broken, const Predicate& wanted) {
  for (size_t i = 0; i < tpu_rules().size(); ++i) {
    if (broken[i] && wanted(tpu_rules()[i])) return &tpu_rules()[i];
  }
  return nullptr;
}

}  // namespace torus::ir
