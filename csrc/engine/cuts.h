#pragma once

// Where the queue is cut into programs. The rules look only at the ops, never at a clock.

#include <cstddef>
#include <span>

#include "engine/op.h"

namespace torus::engine {

constexpr size_t kMinSegment = 16;
constexpr size_t kMaxSegment = 128;
/// How many ops follow a segment before it is sealed, so that its temporaries have died.
constexpr size_t kLaunchDelay = 32;

struct Cut {
  size_t length = 0;
  CutRank rank = CutRank::kLastResort;
  /// Of the last kMinSegment ops before the cut.
  uint64_t name_hash = 0;
  uint64_t detail_hash = 0;
  /// Whether the same stretch of ops comes again within reach.
  bool repeats = false;
};

/// The best place kMinSegment to kMaxSegment ops in: by rank, then by the smallest hashes, then the
/// earliest if it is preferred, else the latest. A smallest always exists, so repeated layers and
/// loops fall into step.
Cut choose_cut(std::span<const Op> ops);

struct Repeats {
  size_t length = 0;
  size_t count = 0;
};

/// The shortest segment with a matmul or a convolution that `ops` begin with twice or more, if any.
Repeats leading_repeats(std::span<const Op> ops);

/// How many of the first `ops` make a program with no more arguments than a TPU takes. At least 1.
size_t count_within_argument_limit(std::span<const Op> ops);

/// Reorders a run of `_foreach_` ops so that all the work on one tensor, a lane, is together, and
/// ranks the ends of lanes best. An optimizer then repeats with the model's layers, and its
/// programs do not grow with their number. `first_serial` is that of `run[0]`.
void group_into_lanes(std::span<Op> run, uint64_t first_serial);

}  // namespace torus::engine
