#pragma once

#include <vector>

#include "base/hash.h"
#include "bounds/history.h"
#include "engine/op.h"

namespace torus::aten {

/// While one exists, this thread's ops are those of one call of a compiled graph.
class CompiledCall {
 public:
  /// `hints` are all the sizes in the graph that change, but for any that depend on data.
  CompiledCall(uint64_t graph, const engine::RegionRef& region, std::vector<bounds::Hint> hints,
               bool depends_on_data);
  CompiledCall(const CompiledCall&) = delete;
  CompiledCall& operator=(const CompiledCall&) = delete;
  ~CompiledCall();

  /// Null outside a compiled graph.
  static const CompiledCall* current();

  uint64_t graph() const { return graph_; }
  const engine::RegionRef& region() const { return region_; }
  const std::vector<bounds::Hint>& hints() const { return hints_; }
  bool depends_on_data() const { return depends_on_data_; }
  /// Of the graph's number and the hints.
  const Digest& digest() const { return digest_; }
  /// Launches the graph, unless it was called by a custom op in another. By now its temporaries
  /// must have died.
  void finish() const;

 private:
  const CompiledCall* outer_;
  uint64_t graph_;
  engine::RegionRef region_;
  std::vector<bounds::Hint> hints_;
  bool depends_on_data_;
  Digest digest_;
};

}  // namespace torus::aten
