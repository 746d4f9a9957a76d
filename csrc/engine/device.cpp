#include "engine/device.h"

namespace torus::engine {

Device::Device(const pjrt::Client& client, PJRT_Device* device, Compiler& compiler, Stats& stats)
    : client_(client),
      device_(device),
      kind_(client.kind_of(device)),
      stats_(stats),
      memory_(client, device),
      launcher_(client, device, compiler, memory_, flights_, stats),
      queue_([this](Segment segment) { submit(std::move(segment)); }) {}

void Device::submit(Segment segment) {
  const Ticket ticket = launcher_.last_ticket() + 1;
  for (const ValueRef& output : segment.bindings.outputs) output->ticket = ticket;
  if (segment.plan.checked_steps() > 0) last_check_ = ticket;
  launcher_.submit(std::move(segment));
}

// Uploads are the one thing that takes memory as soon as it is recorded.
void Device::make_room_for_upload(int64_t bytes) {
  Ticket older_work = 0;
  {
    const std::lock_guard lock(mutex_);
    if (uploaded_since_flush_ > kMaxUploadBytes) flush_locked();
    uploaded_since_flush_ = (queue_.empty() ? 0 : uploaded_since_flush_) + bytes;
    uploaded_since_mark_ += bytes;
    if (uploaded_since_mark_ > kMaxUploadBytes) {
      older_work = std::exchange(upload_mark_, launcher_.last_ticket());
      uploaded_since_mark_ = 0;
    }
  }
  flights_.wait(older_work);
  if (memory_.has_room_for(bytes)) return;
  flights_.wait(flush());
  if (!memory_.has_room_for(bytes)) throw memory_.shortage(bytes, memory_.in_use());
}

Hold Device::upload(TypeRef type, const void* data) {
  make_room_for_upload(type->bytes());
  Hold value(std::make_shared<Value>(std::move(type)));
  value->adopt(client_.upload(device_, *value->type(), data), memory_.ledger());
  return value;
}

void Device::read(const Hold& value, std::span<std::byte> destination) {
  ++stats_.host_reads;
  std::unique_lock lock(mutex_);
  flush_locked();
  // Later work goes on meanwhile: reading a loss does not wait for the optimizer.
  const Ticket needed = std::max(value->ticket, last_check_);
  lock.unlock();
  wait(needed);
  if (const auto failure = flights_.failure_of(*value.ref())) throw Error(*failure);
  if (const std::optional<Scalar>& fill = value->fill()) {
    const auto size = static_cast<size_t>(size_of(fill->dtype));
    for (size_t at = 0; at < destination.size(); at += size) {
      std::memcpy(&destination[at], fill->bits.data(), size);
    }
    return;
  }
  value->buffer().copy_to_host(value->type()->dims.size(), destination).wait();
}

void Device::flush_locked() {
  queue_.flush();
  uploaded_since_flush_ = 0;
}

Ticket Device::flush() {
  const std::lock_guard lock(mutex_);
  flush_locked();
  return launcher_.last_ticket();
}

Ticket Device::mark(std::shared_ptr<Timestamp> reached) {
  const std::lock_guard lock(mutex_);
  flush_locked();
  launcher_.submit_marker(std::move(reached));
  return launcher_.last_ticket();
}

void Device::wait(Ticket ticket) {
  flights_.wait(ticket);
  flights_.raise();
}

bool Device::stop(std::chrono::milliseconds patience) {
  return launcher_.stop(patience) && flights_.drain(patience);
}

}  // namespace torus::engine
