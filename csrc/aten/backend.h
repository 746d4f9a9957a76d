#pragma once

// The process's one backend: its switches, and the runtime once that is open.

#include <c10/core/Device.h>

#include <atomic>
#include <optional>

#include "engine/runtime.h"
#include "ir/reduce.h"

namespace torus::aten {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

struct Switches {
  std::atomic<engine::Mode> mode = engine::Mode::kFused;
  std::atomic<bool> check_nans = true;
  std::atomic<bool> allow_fallback = true;
  /// Overrides PyTorch's own setting for float32 products.
  std::atomic<std::optional<ir::Precision>> precision;
  std::atomic<int> device_count = 1;
};

Switches& switches();

/// What only Python can do. Set once, when the extension is imported.
struct Host {
  /// Finds the plugin and calls `open`.
  void (*open_runtime)() = nullptr;
  engine::Site (*calling_line)() = nullptr;
};

Host& host();

void open(engine::Settings settings);
/// Null until the first tensor is made, and in a forked child.
engine::Runtime* open_runtime_or_null();
/// Opens the runtime if need be. Hold no lock while calling this.
engine::Runtime& runtime();

c10::DeviceIndex current_device();
void set_current_device(c10::DeviceIndex index);
/// The current device for -1. Throws if there is no such device.
c10::DeviceIndex resolve_device(c10::DeviceIndex index);
/// Cuts the queue of every open device.
void flush_all();

}  // namespace torus::aten
