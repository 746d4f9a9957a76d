#pragma once

#include "engine/audit.h"

namespace torus::engine {

struct HostArray {
  static HostArray of(const pjrt::Plugin& plugin, PJRT_Buffer* buffer, const Type& type);

  Type type;
  std::vector<std::byte> bytes;
};

/// Runs a plan one step at a time, each as a program of its own.
class Replay {
 public:
  /// `arguments` are those of the plan's `main`, and must outlive this.
  Replay(const Audit::Place& place, const Program& program,
         const std::vector<HostArray>& arguments);

  /// Runs the next step, and returns its results.
  std::vector<HostArray> advance();

 private:
  PJRT_Buffer* argument(size_t index);

  Audit::Place place_;
  const Plan& plan_;
  const std::vector<HostArray>& given_;
  std::vector<ProgramRef> steps_;
  std::vector<pjrt::Buffer> arguments_;
  std::vector<pjrt::Buffer> results_;
  size_t next_step_ = 0;
  size_t next_operand_ = 0;
  size_t next_scalar_;
};

}  // namespace torus::engine
