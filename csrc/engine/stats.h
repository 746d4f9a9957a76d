#pragma once

#include <atomic>
#include <cstdint>

#include "engine/journal.h"

namespace torus::engine {

/// What `torch.tpu.stats()` reports of the engine.
struct Stats {
  std::atomic<int64_t> compiles = 0;
  std::atomic<int64_t> compile_nanoseconds = 0;
  std::atomic<int64_t> compiled_operations = 0;
  std::atomic<int64_t> memory_cache_hits = 0;
  std::atomic<int64_t> disk_cache_hits = 0;
  std::atomic<int64_t> launches = 0;
  std::atomic<int64_t> uploads = 0;
  std::atomic<int64_t> host_reads = 0;
  std::atomic<int64_t> retries = 0;
  Journal journal;

  void reset() {
    journal.reset();
    for (auto* counter : {&compiles, &compile_nanoseconds, &compiled_operations, &memory_cache_hits,
                          &disk_cache_hits, &launches, &uploads, &host_reads, &retries}) {
      *counter = 0;
    }
  }
};

}  // namespace torus::engine
