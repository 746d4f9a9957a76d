#pragma once

#include <memory>
#include <vector>

#include "engine/device.h"

namespace torus::engine {

struct Settings {
  std::string plugin_path;
  pjrt::Options client_options;
  int device_count = 1;
  CompilerSettings compiler;
};

/// An open plugin with its compiler and devices. It must outlive every value on them.
class Runtime {
 public:
  explicit Runtime(Settings settings);

  const pjrt::Client& client() const { return client_; }
  Device& device(int index) { return *devices_.at(index); }
  int device_count() const { return static_cast<int>(devices_.size()); }
  Stats& stats() { return stats_; }

  /// Drops pending work. False if a compile or a run is still going on: neither can be cancelled.
  bool stop();

 private:
  Stats stats_;
  pjrt::Client client_;
  Compiler compiler_;
  std::vector<std::unique_ptr<Device>> devices_;
};

}  // namespace torus::engine
