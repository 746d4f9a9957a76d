#pragma once

#include <vector>

#include "engine/site.h"
#include "engine/value.h"
#include "ir/fragment.h"

namespace torus::engine {

/// How good a place the end of an op is for a cut. The best comes first.
enum class CutRank : uint8_t { kPreferred, kOrdinary, kLastResort };

/// One recorded call.
struct Op {
  ir::FragmentRef fragment;
  std::vector<Hold> inputs;
  std::vector<Scalar> scalars;
  std::vector<ValueRef> outputs;
  Site site;
  /// The `_foreach_` call that it is one tensor's share of, or 0.
  uint64_t foreach_call = 0;

  // Filled in by the queue.
  uint64_t detail_hash = 0;  ///< Covers sizes and wiring, unlike the hash of the name.
  CutRank rank = CutRank::kOrdinary;
};

}  // namespace torus::engine
