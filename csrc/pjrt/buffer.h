#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "pjrt/plugin.h"

namespace torus::pjrt {

/// Owns one object of a plugin.
template <class Object>
class Owned {
 public:
  Owned() = default;
  Owned(const Plugin& plugin, Object* object) : plugin_(&plugin), object_(object) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  Owned(Owned&& other) noexcept
      : plugin_(other.plugin_), object_(std::exchange(other.object_, nullptr)) {}
  Owned& operator=(Owned&& other) noexcept {
    std::swap(plugin_, other.plugin_);
    std::swap(object_, other.object_);
    return *this;
  }
  ~Owned() {
    if (object_ != nullptr) release_quietly([this] { destroy(*plugin_, object_); });
  }

  explicit operator bool() const { return object_ != nullptr; }
  Object* get() const { return object_; }
  const Plugin& plugin() const { return *plugin_; }
  /// Forgets the object without freeing it.
  void abandon() { object_ = nullptr; }

 private:
  static void destroy(const Plugin& plugin, Object* object);

  const Plugin* plugin_ = nullptr;
  Object* object_ = nullptr;
};

template <>
void Owned<PJRT_Event>::destroy(const Plugin& plugin, PJRT_Event* object);
template <>
void Owned<PJRT_Buffer>::destroy(const Plugin& plugin, PJRT_Buffer* object);

class Event : public Owned<PJRT_Event> {
 public:
  using Owned::Owned;
  using Callback = std::function<void(std::optional<Error>)>;

  void wait() const;
  /// `callback` may run on any thread, this one included. It must not throw or call the plugin.
  void on_ready(Callback callback) &&;
};

/// Starts a row-major copy into `destination`, which must stay valid until the event is ready.
Event copy_to_host(const Plugin& plugin, PJRT_Buffer* buffer, size_t rank,
                   std::span<std::byte> destination);

class Buffer : public Owned<PJRT_Buffer> {
 public:
  using Owned::Owned;

  /// With the device's padding. Empty if the plugin cannot tell, as for a buffer that has failed.
  std::optional<int64_t> bytes_on_device() const;
  Event copy_to_host(size_t rank, std::span<std::byte> destination) const {
    return pjrt::copy_to_host(plugin(), get(), rank, destination);
  }
  /// The same copy, done on return.
  void read(size_t rank, std::span<std::byte> destination) const;
};

}  // namespace torus::pjrt
