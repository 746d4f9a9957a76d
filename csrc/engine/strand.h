#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace torus::engine {

class Strand;
using StrandRef = std::shared_ptr<Strand>;

/// The work of one of the user's threads, with the backward passes that autograd runs for it. Each
/// has a queue on every device, and errors of its own.
class Strand {
 public:
  Strand(uint32_t slot, bool is_main) : slot_(slot), is_main_(is_main) {}

  /// The one that this thread works for now.
  static const StrandRef& current();
  static const StrandRef& of_this_thread();
  /// Set once. Returns null unless this thread is working for another.
  static inline const StrandRef* (*find_employer)() = nullptr;

  /// Small, and passed on to a later thread, which thereby takes over what this one has learned.
  uint32_t slot() const { return slot_; }
  bool is_main() const { return is_main_; }
  bool has_ended() const { return has_ended_; }

 private:
  class Lease;

  uint32_t slot_;
  bool is_main_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace torus::engine
