#pragma once

#include <string>
#include <vector>

#include "pjrt/buffer.h"

namespace torus::pjrt {

template <>
void Owned<PJRT_Executable>::destroy(const Plugin& plugin, PJRT_Executable* object);
template <>
void Owned<PJRT_LoadedExecutable>::destroy(const Plugin& plugin, PJRT_LoadedExecutable* object);

/// StableHLO text in the C API's form. It points into `text`.
PJRT_Program program_from(const std::string& text);

struct Execution {
  std::vector<Buffer> outputs;
  Event done;
};

/// What a compiler made of a program.
struct Compiled {
  /// A serialized HLO module.
  std::string optimized_program;
  /// What a run takes besides its arguments and outputs.
  int64_t temporary_bytes = 0;
  /// What it takes besides its arguments: those, and outputs that reuse no argument.
  int64_t added_bytes = 0;
  /// For `Client::deserialize`.
  std::string serialized;

  static Compiled of(const Owned<PJRT_Executable>& executable, bool serialize);
};

class Executable : public Owned<PJRT_LoadedExecutable> {
 public:
  using Owned::Owned;

  /// The replicas of a program find each other by `launch_id`.
  Execution execute(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                    size_t output_count, int32_t launch_id = 0,
                    std::span<const int64_t> spared = {}) const;
  /// Valid only for the same build of the plugin, on the same kind of device.
  std::string serialize() const;
  /// It must not outlive this.
  Owned<PJRT_Executable> unloaded() const;
};

}  // namespace torus::pjrt
