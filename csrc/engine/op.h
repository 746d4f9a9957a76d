#pragma once

#include "base/short_list.h"
#include "engine/joint.h"
#include "engine/site.h"
#include "engine/value.h"
#include "ir/fragment.h"

namespace torus::engine {

/// How good a place the end of an op is for a cut. The best comes first.
enum class CutRank : uint8_t { kPreferred, kOrdinary, kLastResort };

/// A compiled function. The ops of one of its calls wait in the queue until it ends.
struct Region {
  /// XLA options besides the platform's, encoded.
  std::string options;
  /// Whether they then form one program. If not, they are cut as eager ops are.
  bool is_whole = true;
};

using RegionRef = std::shared_ptr<const Region>;

/// One recorded call.
struct Op {
  /// An output that takes the place of `old` in its storage. If the op fails, or anything that it
  /// depends on, the output gets the contents of `old`.
  struct Write {
    int32_t output = 0;
    Hold old;
  };
  /// What autograd made of the call.
  struct Autograd {
    bool is_on = false;
    bool is_differentiated = false;
    /// Whether it is in place and under `no_grad`.
    bool writes_quietly = false;
    /// A bit for each of the first inputs, set if it is a model's parameter that is only read.
    uint32_t parameters = 0;
  };

  ir::FragmentRef fragment;
  ShortList<Hold, 3> inputs;
  ShortList<Scalar, 1> scalars;
  ShortList<ValueRef, 1> outputs;
  /// In the order of their outputs.
  ShortList<Write, 1> writes;
  Autograd autograd;
  Site site;
  /// The `_foreach_` call that it is one tensor's share of, or 0.
  uint64_t foreach_call = 0;
  RegionRef region;
  /// Null unless it is a collective.
  std::shared_ptr<const Joint> joint;

  // Filled in by the device.
  /// Whether it depends on all the ops before it, as the rest of a training step does: on the CPU,
  /// an error in any of them would have kept it from running.
  bool follows = false;
  uint64_t detail_hash = 0;  ///< Covers sizes and wiring, unlike the hash of the name.
  CutRank rank = CutRank::kOrdinary;

  /// Visits its inputs, and what it writes over.
  template <class Visit>
  void for_each_source(const Visit& visit) const {
    for (const Hold& input : inputs) visit(*input.ref());
    for (const Write& write : writes) visit(*write.old.ref());
  }
};

}  // namespace torus::engine
