#pragma once

#include "pjrt/client.h"

namespace stand_in {

using torus::Type;

/// XLA's CPU plugin, which does the arithmetic. It has a device for each of the machine's chips.
const torus::pjrt::Client& host();

/// A number from the environment.
int64_t setting(const char* name, int64_t otherwise);
int64_t memory_limit();

struct Program {
  /// Refuses a few of the things that a TPU's compiler does, in its words.
  static std::shared_ptr<const Program> compile(const std::string& text,
                                                const std::string& options);
  static std::shared_ptr<const Program> deserialize(std::string_view bytes);
  std::string serialize() const;

  Program(std::string main_signature, torus::pjrt::Executable on_host);

  std::string signature;
  torus::pjrt::Executable executable;
  std::vector<Type> parameters;
  /// For each parameter, the output that takes its memory, or -1.
  std::vector<int64_t> donated_to;
  std::vector<Type> outputs;
  int64_t temporary_bytes = 0;
  /// Those of its replicas. Empty if it runs on any one.
  std::vector<int64_t> devices;
};

using ProgramRef = std::shared_ptr<const Program>;

}  // namespace stand_in
