#pragma once

#include <c10/core/Allocator.h>

#include <mutex>

#include "engine/value.h"

namespace torus::aten {

/// What a device storage's pointer owns: the value that it holds now. The address itself is only
/// a handle. Writing to a tensor replaces the value, so that every alias sees the write.
class Contents {
 public:
  Contents(c10::DeviceIndex device, int64_t bytes) : device_(device), bytes_(bytes) {}

  /// Throws for a pointer that our allocator did not make.
  static Contents& of(const c10::DataPtr& pointer);

  c10::DeviceIndex device() const { return device_; }
  int64_t bytes() const { return bytes_; }

  /// Empty if nothing has been written yet.
  engine::Hold get() const {
    const std::lock_guard lock(mutex_);
    return value_;
  }
  void set(engine::Hold value) {
    const std::lock_guard lock(mutex_);
    std::swap(value_, value);
  }

 private:
  c10::DeviceIndex device_;
  int64_t bytes_;
  mutable std::mutex mutex_;
  engine::Hold value_;
};

/// Takes no device memory: that happens when the op that fills the storage is launched.
c10::DataPtr allocate(c10::DeviceIndex device, int64_t bytes);
c10::Allocator* allocator();

}  // namespace torus::aten
