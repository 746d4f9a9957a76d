#pragma once

#include <mutex>

#include "engine/launcher.h"
#include "engine/queue.h"

namespace torus::engine {

/// The modes differ only in where the queue is cut.
enum class Mode : uint8_t {
  kDebug,   ///< After each op, which is then waited for.
  kStrict,  ///< After each op.
  kFused,   ///< Into segments.
};

/// One device's order of work. Thread-safe; streams are labels on this one order.
class Device {
 public:
  /// A loop that uploads and never reads holds about three times this much in batches.
  static constexpr int64_t kMaxUploadBytes = int64_t{128} << 20;

  Device(const pjrt::Client& client, PJRT_Device* device, Compiler& compiler, Stats& stats);

  /// Queues `op`, and calls `commit` to put its outputs into their storages. In debug mode that
  /// happens only once the op has succeeded. The queue is cut wherever `phase` changes.
  template <class Commit>
  void record(Op op, Mode mode, int64_t phase, const Commit& commit) {
    {
      const std::lock_guard lock(mutex_);
      if (std::exchange(phase_, phase) != phase) flush_locked();
      queue_.push(std::move(op));
      if (mode != Mode::kDebug) commit();
      mode == Mode::kFused ? queue_.advance() : flush_locked();
    }
    if (mode != Mode::kDebug) return launcher_.throttle();
    synchronize();
    commit();
  }

  /// Copies row-major `data` to the device.
  Hold upload(TypeRef type, const void* data);
  /// Cuts the queue, waits for `value` and for every check so far, and copies it out row-major.
  void read(const Hold& value, std::span<std::byte> destination);

  /// Cuts the queue. The ticket is complete once all that was recorded has run.
  Ticket flush();
  /// The same, and sets `reached` to the time at which that happens.
  Ticket mark(std::shared_ptr<Timestamp> reached);
  bool is_complete(Ticket ticket) { return flights_.is_complete(ticket); }
  /// Throws the first error that has come up since the last wait.
  void wait(Ticket ticket);
  void synchronize() { wait(flush()); }
  /// Waits until what has been cut is compiled and launched. Makes no cut.
  void wait_until_launched() { launcher_.wait_until_launched(); }
  /// Drops pending work. Returns whether the device was idle within `patience`.
  bool stop(std::chrono::milliseconds patience);

  Memory& memory() { return memory_; }
  const std::string& kind() const { return kind_; }

 private:
  void submit(Segment segment);
  void flush_locked();
  void make_room_for_upload(int64_t bytes);

  const pjrt::Client& client_;
  PJRT_Device* device_;
  std::string kind_;
  Stats& stats_;
  Memory memory_;
  Flights flights_;
  Launcher launcher_;

  std::mutex mutex_;
  Queue queue_;
  int64_t phase_ = 0;
  Ticket last_check_ = 0;
  int64_t uploaded_since_flush_ = 0;
  int64_t uploaded_since_mark_ = 0;
  Ticket upload_mark_ = 0;
};

}  // namespace torus::engine
