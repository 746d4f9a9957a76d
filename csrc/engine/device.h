#pragma once

#include <mutex>

#include "engine/early_copy.h"
#include "engine/exchange.h"
#include "engine/launcher.h"
#include "engine/track.h"

namespace torus::engine {

/// The modes differ only in where the queue is cut.
enum class Mode : uint8_t {
  kDebug,   ///< After each op, which is then waited for.
  kStrict,  ///< After each op.
  kFused,   ///< Into segments.
  kLazy,    ///< Only where the user or a read asks for it, as in PyTorch/XLA.
};

/// One device: a queue for each strand, and one order for the programs that are cut from them.
/// Thread-safe. "The queue" below is that of the caller's strand.
class Device {
 public:
  /// A loop that uploads and never reads holds about three times this much in batches.
  static constexpr int64_t kMaxUploadBytes = int64_t{128} << 20;

  Device(const pjrt::Client& client, PJRT_Device* device, Compiler& compiler, Stats& stats);

  /// Queues `op` if `commit`, which puts its outputs into their storages, returns true. In debug
  /// mode it is called only once the op has succeeded. The queue is cut wherever `phase` or the
  /// op's region changes, and only debug mode cuts it within a region.
  template <class Commit>
  bool record(Op&& op, Mode mode, int64_t phase, const Commit& commit) {
    const StrandRef& strand = Strand::current();
    {
      const std::lock_guard lock(mutex_);
      if (mode != Mode::kDebug && !commit()) return false;
      push(track_of(strand), std::move(op), mode, phase);
    }
    if (mode == Mode::kDebug) {
      wait(launcher_.last_ticket());
      return commit();
    }
    launcher_.throttle();
    return true;
  }
  void record(Op op, Mode mode, int64_t phase) {
    record(std::move(op), mode, phase, [] { return true; });
  }

  /// Copies row-major `data` to the device.
  Hold upload(TypeRef type, const void* data, bounds::ShapeRef padding = nullptr, Site site = {});
  /// Cuts the queue, waits for `value`, and copies it out row-major. Throws the error of any op
  /// that it depends on.
  void read(const Hold& value, std::span<std::byte> destination, Site site = {});
  /// The same, with no cut unless `value` is queued.
  void fetch(const Hold& value, std::span<std::byte> destination, Site site = {});
  /// Whether the op that makes `value` is still in a queue.
  bool is_queued(const Hold& value);
  /// Whether `value` is sure to be sound. Waits for a launch to tell, but cuts no queue.
  bool is_sound(const Hold& value);
  /// Whether `value` is known by now to have no contents.
  bool is_lost(const Hold& value);

  /// Cuts the queue, and lends `operand` to an exchange that will make `result`. Either may be
  /// empty.
  std::shared_ptr<Exchange> begin_exchange(const Hold& operand, ValueRef result, Site site);
  /// In a dry run, lists `plan` where that exchange would have run it.
  void list_exchange(Plan plan, ValueRef operand, ValueRef result, Site site);
  /// Whether all ranks are known to run the same ops now, so that collectives can stay among them.
  bool is_in_lockstep() const { return lockstep_depth_.load(std::memory_order_relaxed) > 0; }
  /// Enters such a stretch with 1, and leaves it with -1. Cuts the queue.
  void change_lockstep(int change);

  /// Counts the reads, waits, backward passes and new batches that have followed some work. With no
  /// notion of a step, this is how a size that changes is told from the sizes of different layers.
  int64_t turn();
  /// Tells of an upload by the user, which may be a new batch.
  void note_new_data();

  /// Cuts the queue. The ticket is complete once all that was recorded has run.
  Ticket flush(const StrandRef& strand = Strand::current());
  /// Cuts the queue if it ends with ops of `region`.
  void end_region(const RegionRef& region);
  /// Like `flush`, and sets `reached` to the time at which that happens.
  Ticket mark(std::shared_ptr<Timestamp> reached);
  bool is_complete(Ticket ticket) { return flights_.is_complete(ticket); }
  /// Throws the first error that the caller's strand has not been told of.
  void wait(Ticket ticket);
  /// Waits for the exchanges too. Throws also for threads that have ended, and on the main thread,
  /// for all others.
  void synchronize();
  /// Cuts the queue, and throws if anything recorded so far has failed or will. Waits no longer
  /// than it takes to know. For the ends of backward passes, and the start of what relies on them.
  void confirm();
  /// Makes the checks that are pending, and returns the errors that nobody has had.
  std::vector<Error> unreported_errors();
  /// Waits until what has been cut is compiled and launched. Makes no cut.
  void wait_until_launched() { launcher_.wait_until_launched(); }
  /// Drops pending work. Returns whether the device was idle within `patience`.
  bool stop(std::chrono::milliseconds patience);

  DryRun& dry_run() { return launcher_.dry_run(); }
  Memory& memory() { return memory_; }
  const std::string& kind() const { return kind_; }
  /// The plugin's number for it, among the devices of all processes.
  int64_t id() const { return id_; }
  pjrt::Options attributes() const { return client_.attributes_of(device_); }

 private:
  // These need the mutex.
  Track& track_of(const StrandRef& strand);
  void push(Track& track, Op&& op, Mode mode, int64_t phase);
  void submit(Track& track, Segment segment);

  /// Throws the error, and counts the caller as told.
  [[noreturn]] void raise(const Taint& taint);
  void raise_standing();
  /// Null where it would gain nothing.
  std::shared_ptr<EarlyCopy> start_early_copy(const Value& value);
  void note_transfer(Timeline::Kind kind, const Value& value, Site site, Timestamp start) const;
  /// The exchanges that have not finished. A receive may be posted long before its send.
  std::vector<SignalRef> open_exchanges(bool with_receives);
  void make_room_for_upload(int64_t bytes);

  const pjrt::Client& client_;
  PJRT_Device* device_;
  std::string kind_;
  int64_t id_;
  Compiler& compiler_;
  Stats& stats_;
  Memory memory_;
  Flights flights_;
  Launcher launcher_;

  std::mutex mutex_;
  /// By their strands' slots.
  std::vector<std::unique_ptr<Track>> tracks_;
  /// The first of them again, for `turn`, which every op calls and which should take no lock.
  std::array<std::atomic<const Track*>, 64> first_tracks_{};
  Ticket last_check_ = 0;
  int64_t uploaded_since_mark_ = 0;
  Ticket upload_mark_ = 0;
  struct OpenExchange {
    SignalRef finished;
    bool has_operand;
  };
  std::vector<OpenExchange> exchanges_;
  std::atomic<int> lockstep_depth_ = 0;
};

}  // namespace torus::engine
