#pragma once

// The process's one backend: its switches, and the runtime once that is open.

#include <c10/core/Device.h>

#include <atomic>
#include <optional>

#include "engine/runtime.h"
#include "ir/reduce.h"

namespace at {
class Tensor;
}  // namespace at

namespace torus::aten {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

/// What the device is, or in a rehearsal, what it stands for. It decides only what falls back.
enum class Hardware : uint8_t { kOther, kHost, kTpu };

struct Switches {
  std::atomic<engine::Mode> mode = engine::Mode::kFused;
  std::atomic<bool> check_nans = true;
  std::atomic<bool> allow_fallback = true;
  std::atomic<Hardware> hardware = Hardware::kOther;
  /// Overrides PyTorch's own setting for float32 products.
  std::atomic<std::optional<ir::Precision>> precision;
  /// Whether float32 products are rounded as on a TPU, whatever the platform.
  std::atomic<bool> emulate_precision = false;
  /// Whether sizes that keep changing are padded without being marked.
  std::atomic<bool> dynamic_shapes = true;
  /// For tests; see `bounds::Request`.
  std::atomic<bool> poison_padding = false;
  std::atomic<int> device_count = 1;
  /// Under a launcher, the index of this process's one device. The others are those of its host's
  /// other ranks, and here they are only other names for it.
  std::atomic<std::optional<c10::DeviceIndex>> own_device;
};

Switches& switches();

/// What only Python can do. Set once, when the extension is imported.
struct Host {
  /// Finds the plugin and calls `open`.
  void (*open_runtime)() = nullptr;
  engine::Site (*calling_line)() = nullptr;
  /// Also true of a view of one. It takes no GIL.
  bool (*is_parameter)(const at::Tensor&) = nullptr;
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
/// Cuts this thread's queue on every open device.
void flush_all();
/// See `Device::confirm`. Throws PyTorch's exceptions.
void confirm_all();
/// Issues the warning about a loop that keeps compiling, or a program that did not, if one is due.
void warn_of_compiles();
void warn_at(engine::Site site, const std::string& message);

}  // namespace torus::aten
