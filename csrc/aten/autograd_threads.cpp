#include "aten/autograd_threads.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <utility>

#include "aten/backend.h"

namespace torus::aten {
namespace {

using torch::autograd::Engine;

/// Guarded by the GIL.
enum class AutogradThreads : uint8_t { kUndecided, kPutOff, kLeftToPyTorch };
AutogradThreads autograd_threads = AutogradThreads::kUndecided;

/// PyTorch starts them only once, and lets only a subclass do so again.
struct EngineAccess : Engine {
  static void start_missing_threads(Engine& engine) {
    // A backward pass from C++ may have come first, and have started them.
    if ((engine.*&EngineAccess::device_ready_queues_).empty()) {
      (engine.*&EngineAccess::start_device_threads)();
    }
  }
};

bool has_other_accelerator() {
  return std::ranges::any_of(c10::impl::device_guard_impl_registry, [](const auto& registered) {
    const c10::impl::DeviceGuardImplInterface* guard = registered.load();
    return guard != nullptr && guard->type() != c10::kCPU && guard->type() != c10::kMeta &&
           guard->type() != c10::kLazy && guard->type() != kDeviceType && guard->deviceCount() > 0;
  });
}

}  // namespace

void put_off_autograd_threads() {
  if (autograd_threads != AutogradThreads::kUndecided || has_other_accelerator()) return;
  const int count = switches().device_count.exchange(0);
  Engine::get_default_engine().initialize_device_threads_pool();
  switches().device_count = count;
  autograd_threads = AutogradThreads::kPutOff;
}

void start_autograd_threads() {
  if (std::exchange(autograd_threads, AutogradThreads::kLeftToPyTorch) ==
      AutogradThreads::kPutOff) {
    EngineAccess::start_missing_threads(Engine::get_default_engine());
  }
}

}  // namespace torus::aten
