#pragma once

#include <map>

#include "collectives/on_devices.h"
#include "engine/device.h"

namespace torus::collectives {

/// One rank's part in a collective, from its call to its end.
struct Request {
  Collective collective;
  engine::Site site;
  /// For values on a device.
  std::shared_ptr<engine::Exchange> exchange;
  /// Otherwise, memory on the host that `owner` keeps alive. See `Wire::exchange`.
  std::span<std::byte> operand;
  std::span<std::byte> result;
  std::shared_ptr<void> owner;

  /// A receive that fails before `wait` is called keeps its failure for that call.
  enum class Attention : uint8_t { kNone, kAwaited, kFailedUnseen };
  std::atomic<Attention> attention = Attention::kNone;
  /// Returns whether `next` came first.
  bool attend(Attention next) {
    Attention none = Attention::kNone;
    return attention.compare_exchange_strong(none, next);
  }
  std::stop_source call_off;

  /// Fires when the hosts have done their part. The rest can be read only after that.
  engine::Signal settled;
  std::optional<Error> failure;
  /// For a receive, the rank that it came from.
  int64_t source = 0;
};

/// A rank's view of a group. Thread-safe, but all ranks must start collectives in one order.
class Group : public std::enable_shared_from_this<Group> {
 public:
  /// `members` are ranks of the world. `connected` says that the plugin links their devices. With
  /// no `wire`, this is a rehearsal: the other ranks do not exist, and nothing may be started.
  Group(std::unique_ptr<Wire> wire, Dims members, int64_t rank, bool connected);

  int64_t size() const { return std::ssize(members_); }
  bool is_connected() const { return connected_; }
  bool is_rehearsed() const { return wire_ == nullptr; }
  const Dims& members() const { return members_; }
  int64_t rank() const { return rank_; }

  /// Never waits. It runs in a `Lane` that this group owns.
  void start(const std::shared_ptr<Request>& request);

  /// For the world: an op that does `collective` over `part`, inside a program that all ranks run.
  /// The first call for each part waits for the other ranks, to learn what their parts are.
  engine::Op joint_op(const Group& part, const Collective& collective, engine::Site site,
                      const engine::Device& device);

 private:
  Meeting::Attendee attendee(std::string call, int64_t serial, Wire::Timeout timeout = {}) const;
  void hold(Meeting meeting, const std::function<void(Meeting&)>& business);
  void carry_out(Request& request, Meeting& meeting);
  Dims devices_for(const Request& request, Meeting& meeting, int64_t highest, int64_t lowest);
  /// Copies the operand from the device to the host, and makes room there for the result.
  void stage(Request& request) const;
  void run_on_hosts(Request& request, Meeting& meeting);
  /// For each rank of the world: its part, by that part's first member, and its place in it.
  Dims seats_like(const Group& part, engine::Site site, const engine::Device& device);
  const ir::Teams& teams_like(const Group& part, engine::Site site, const engine::Device& device);
  /// Needs `joint_mutex_`.
  std::shared_ptr<const engine::Joint> next_joint(engine::Site site, int64_t id);

  static inline std::atomic<int64_t> groups = 0;
  const int64_t number_ = ++groups;
  const std::unique_ptr<Wire> wire_;
  const Dims members_;
  const int64_t rank_;
  const bool connected_;

  std::mutex mutex_;
  /// How many have been started, by their tag.
  std::map<int, int64_t> collectives_;
  int64_t sends_ = 0;
  std::optional<Error> breakdown_;
  /// Only the lane of collectives uses it.
  Dims devices_;

  std::mutex joint_mutex_;
  /// By the number of this rank's part.
  std::map<int64_t, ir::Teams> teams_;
  std::string joint_options_;
  int64_t joint_ops_ = 0;
  /// Only the launcher uses it.
  int64_t joint_launches_ = 0;
};

}  // namespace torus::collectives
