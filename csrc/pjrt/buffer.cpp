#include "pjrt/buffer.h"

#include <cstring>
#include <memory>
#include <numeric>

namespace torus::pjrt {

template <>
void Owned<PJRT_Event>::destroy(const Plugin& plugin, PJRT_Event* object) {
  TORUS_PJRT(plugin, Event_Destroy, .event = object);
}

template <>
void Owned<PJRT_Buffer>::destroy(const Plugin& plugin, PJRT_Buffer* object) {
  TORUS_PJRT(plugin, Buffer_Destroy, .buffer = object);
}

void Event::wait() const {
  if (*this) TORUS_PJRT(plugin(), Event_Await, .event = get());
}

void Event::on_ready(Callback callback) && {
  struct Pending {
    Event event;
    Callback callback;
  };
  const auto notify = [](PJRT_Error* error, void* context) {
    const std::unique_ptr<Pending> pending(static_cast<Pending*>(context));
    pending->callback(error != nullptr ? std::optional(pending->event.plugin().take(error))
                                       : std::nullopt);
  };
  const Plugin& owner = plugin();
  PJRT_Event* event = get();
  auto* pending = new Pending{std::move(*this), std::move(callback)};
  try {
    TORUS_PJRT(owner, Event_OnReady, .event = event, .callback = notify, .user_arg = pending);
  } catch (const Error& error) {
    std::unique_ptr<Pending>(pending)->callback(error);
  }
}

std::optional<int64_t> Buffer::bytes_on_device() const {
  try {
    return TORUS_PJRT(plugin(), Buffer_OnDeviceSizeInBytes, .buffer = get())
        .on_device_size_in_bytes;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Event copy_to_host(const Plugin& plugin, PJRT_Buffer* buffer, size_t rank,
                   std::span<std::byte> destination) {
  // With no layout given, a TPU would hand over its own order of dimensions.
  std::vector<int64_t> minor_to_major(rank);
  std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
  PJRT_Buffer_MemoryLayout layout{
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = rank},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  const auto copy = TORUS_PJRT(plugin, Buffer_ToHostBuffer, .src = buffer, .host_layout = &layout,
                               .dst = destination.data(), .dst_size = destination.size());
  return {plugin, copy.event};
}

void Buffer::read(size_t rank, std::span<std::byte> destination) const {
  // The CPU plugin would wake another thread for the copy, which costs more than a short one.
  constexpr size_t kShortCopy = 1 << 16;
  if (destination.empty() || destination.size() > kShortCopy ||
      !TORUS_PJRT(plugin(), Buffer_IsOnCpu, .buffer = get()).is_on_cpu) {
    return copy_to_host(rank, destination).wait();
  }
  Event(plugin(), TORUS_PJRT(plugin(), Buffer_ReadyEvent, .buffer = get()).event).wait();
  const auto memory = TORUS_PJRT(plugin(), Buffer_OpaqueDeviceMemoryDataPointer, .buffer = get());
  std::memcpy(destination.data(), memory.device_memory_ptr, destination.size());
}

}  // namespace torus::pjrt
