#pragma once

#include <atomic>

#include "events.h"
#include "links.h"

namespace stand_in {

struct Array {
  Type type;
  /// Gives the memory back once nothing holds it.
  std::shared_ptr<const void> memory;
  PromiseRef ready;
  /// Set before `ready` is settled.
  torus::pjrt::Buffer contents;
  std::atomic<bool> is_donated = false;

  /// Throws if it was donated.
  void check_alive() const;
};

using ArrayRef = std::shared_ptr<Array>;

/// The one device that a process owns.
class Chip {
 public:
  /// Takes the chip that libtpu's variables name, for the life of the process.
  static Chip& open();

  int64_t id() const { return id_; }
  /// Where it is, and what it has done so far.
  torus::pjrt::Options attributes() const;

  ArrayRef upload(const Type& type, const void* data);
  PromiseRef read(const ArrayRef& array, bool has_layout, std::span<std::byte> destination);
  /// Only enqueues. All the outputs share one `ready`.
  std::vector<ArrayRef> execute(const ProgramRef& program, const std::vector<ArrayRef>& arguments,
                                std::span<const int64_t> spared, int32_t launch_id);

 private:
  Chip();
  std::shared_ptr<const void> allocate(int64_t bytes);
  Outcome run(const Program& program, const std::vector<ArrayRef>& arguments,
              const std::vector<ArrayRef>& outputs, int32_t launch_id);

  int64_t number_;
  int64_t id_;
  int64_t limit_ = memory_limit();
  int64_t halting_launch_ = setting("STAND_IN_HALT_AT_LAUNCH", INT64_MAX);
  std::chrono::microseconds launch_delay_{setting("STAND_IN_LAUNCH_MICROSECONDS", 100)};
  std::chrono::microseconds transfer_delay_{setting("STAND_IN_TRANSFER_MICROSECONDS", 100)};
  Links links_;
  Worker core_;
  Worker transfers_;

  std::atomic<int64_t> bytes_in_use_ = 0;
  std::atomic<int64_t> uploads_ = 0;
  std::atomic<int64_t> reads_ = 0;
  /// Those that were asked for only after their program had ended.
  std::atomic<int64_t> late_reads_ = 0;
  std::atomic<int64_t> launches_ = 0;
  std::atomic<int64_t> busy_nanoseconds_ = 0;
};

}  // namespace stand_in
