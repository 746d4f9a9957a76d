#pragma once

#include <map>
#include <span>
#include <unordered_map>

#include "engine/compiler.h"
#include "engine/value.h"

namespace torus::engine {

/// The numbers that programs take, as buffers. Each is uploaded once, and stays while it is in use.
/// They stay separate arguments: sliced from a vector, they would make compiles far slower, and
/// each program would need an upload of its own whenever one of its numbers changed.
class ScalarPool {
 public:
  /// A number is dropped once about this many others have come since its last use.
  static constexpr size_t kGeneration = 4096;
  static constexpr int64_t kMostInOneTransfer = 16;

  ScalarPool(const pjrt::Client& client, PJRT_Device* device, const Compiler& compiler,
             Stats& stats);

  /// They are valid until the next call.
  std::vector<PJRT_Buffer*> buffers_for(std::span<const Scalar> scalars);

 private:
  struct Hash {
    size_t operator()(const Scalar& scalar) const;
  };
  using Buffers = std::unordered_map<Scalar, pjrt::Buffer, Hash>;

  /// `scalars` have one type.
  void upload(std::span<const Scalar> scalars);
  const pjrt::Executable& splitter(const Type& type);

  const pjrt::Client& client_;
  PJRT_Device* device_;
  const Compiler& compiler_;
  Stats& stats_;
  Buffers recent_;
  Buffers older_;
  std::map<DType, pjrt::Executable> splitters_;
};

}  // namespace torus::engine
