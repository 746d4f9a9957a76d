#pragma once

#include "engine/value.h"

namespace torus::engine {

/// A small value's copy to the host, asked for while its program still runs. It then travels beside
/// the program's status, and a read waits once. It has its own memory, since Ctrl-C may end the
/// wait for it.
class EarlyCopy {
 public:
  static constexpr int64_t kMaxBytes = 64 << 10;

  /// Throws no error of the buffer's: the program that failed has a better one.
  static std::shared_ptr<EarlyCopy> start(const pjrt::Buffer& buffer, const Type& type);
  void finish(std::span<std::byte> destination);

 private:
  std::vector<std::byte> bytes_;
  std::optional<Error> error_;
  Signal arrived_;
};

}  // namespace torus::engine
