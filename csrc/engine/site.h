#pragma once

#include <cstdint>
#include <string>

namespace torus::engine {

/// The line of the user's program that called an op. Small, since every op carries one.
struct Site {
  uint32_t id = 0;  ///< 0 where no line is known.
  bool backward = false;
  /// The profiler's number for the op, or 0.
  uint32_t call = 0;

  struct Location {
    std::string file;
    uint32_t line = 0;
    /// Such as `LlamaMLP.forward`. Empty if it is not known.
    std::string function;
  };

  /// So many sites of code that is gone are remembered. Beyond that, the oldest's ids are reused.
  static constexpr size_t kMaxReleased = 1 << 14;

  /// The same arguments give the same site. `instruction` tells the calls on one line apart.
  static Site at(Location location, uint32_t instruction = 0);
  /// Undoes one call of `at`, once the code that it was for is gone.
  void release() const;
  Location location() const;
  /// `at train.py:12`, or `in the backward pass of train.py:12`.
  std::string describe() const;
};

}  // namespace torus::engine
