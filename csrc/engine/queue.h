#pragma once

#include <functional>
#include <vector>

#include "engine/cuts.h"
#include "engine/segment.h"

namespace torus::engine {

/// The ops that have been recorded and not yet sealed. Not thread-safe.
class Queue {
 public:
  /// A longer run of `_foreach_` calls is grouped in parts, so that the queue stays bounded.
  static constexpr int kMaxForeachCalls = 64;

  explicit Queue(std::function<void(Segment)> sink) : sink_(std::move(sink)) {}

  bool empty() const { return waiting().empty(); }

  void push(Op&& op);
  /// Seals segments for as long as too many ops wait.
  void advance();
  /// Seals everything: as one segment if `whole`, and else so that layers share programs.
  void flush(bool whole = false);

 private:
  std::span<const Op> waiting() const { return std::span(ops_).subspan(sealed_); }
  void close_foreach_run();
  void cut(size_t length);

  std::function<void(Segment)> sink_;
  std::vector<Op> ops_;
  size_t sealed_ = 0;  // Emptied ops at the front, which are erased in bulk.
  uint64_t serial_ = 0;
  Cut last_cut_;

  // The run of `_foreach_` ops at the end of the queue.
  size_t run_length_ = 0;
  int run_calls_ = 0;
};

}  // namespace torus::engine
