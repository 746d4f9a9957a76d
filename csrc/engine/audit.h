#pragma once

#include "engine/compiler.h"
#include "engine/segment.h"

namespace torus::engine {

struct AuditSettings {
  /// XLA's CPU plugin.
  std::string plugin_path;
  CompilerSettings compiler;
  /// The largest difference between two arrays, or with no second, the largest finite magnitude.
  double (*distance)(const Type&, std::span<const std::byte>, std::span<const std::byte>) = nullptr;
};

/// Runs programs once more, op by op on the CPU plugin, and finds where a device parts from that.
/// Thread-safe.
class Audit {
 public:
  struct Remark {
    Site site;
    std::string text;
  };
  struct Summary {
    int64_t agreed = 0;
    std::vector<Remark> differed;
    std::vector<Remark> unchecked;
  };
  /// The device that is under test.
  struct Place {
    const pjrt::Client& client;
    PJRT_Device* device;
    Compiler& compiler;
  };

  explicit Audit(AuditSettings settings);

  /// Runs `program` itself, and leaves its `arguments` as they are. Throws nothing.
  void check(const Place& place, const Program& program, const Bindings& bindings,
             std::span<PJRT_Buffer* const> arguments);
  Summary summary();
  bool stop(std::chrono::milliseconds patience) { return compiler_.stop(patience); }

 private:
  class Comparison;

  Stats stats_;
  pjrt::Client client_;
  Compiler compiler_;
  decltype(AuditSettings::distance) distance_;
  std::mutex mutex_;
  Summary summary_;
};

}  // namespace torus::engine
