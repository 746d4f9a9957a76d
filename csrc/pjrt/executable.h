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

class Executable : public Owned<PJRT_LoadedExecutable> {
 public:
  using Owned::Owned;

  Execution execute(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                    size_t output_count) const;
  /// Valid only for the same build of the plugin, on the same kind of device.
  std::string serialize() const;
};

}  // namespace torus::pjrt
