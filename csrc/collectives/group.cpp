#include "collectives/group.h"

#include <algorithm>

#include "collectives/lanes.h"
#include "collectives/receives.h"
#include "pjrt/compile_options.h"

namespace torus::collectives {
namespace {

using Kind = Collective::Kind;

// Meetings with different tags go on side by side.
enum Tag : uint8_t { kCollectives, kHostCollectives, kJointLaunches, kTeams, kFirstTransfer };

int tag_of(const Collective& collective) {
  if (collective.is_transfer()) return kFirstTransfer + 2 * collective.tag;
  return collective.is_on_host ? kHostCollectives : kCollectives;
}

/// A lane stages one collective at a time, and fresh pages would cost it more than its copies.
std::byte* staging_memory(size_t bytes) {
  thread_local std::unique_ptr<std::byte[]> memory;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
    capacity = bytes;
  }
  return memory.get();
}

std::string describe(const Request& request) {
  const Collective& collective = request.collective;
  std::string text = collective.terms();
  if (collective.is_transfer())
    text = (collective.kind == Kind::kSend ? "sent " : "awaited ") + text;
  if (!collective.sent.empty()) {
    text += str(", sending ", collective.sent, " and expecting ", collective.received);
  }
  return str(text, collective.is_on_host ? " on the CPU " : " ", request.site.describe());
}

}  // namespace

Group::Group(std::unique_ptr<Wire> wire, Dims members, int64_t rank, bool connected)
    : wire_(std::move(wire)), members_(std::move(members)), rank_(rank), connected_(connected) {}

Meeting::Attendee Group::attendee(std::string call, int64_t serial, Wire::Timeout timeout) const {
  return {*wire_, members_, rank_, timeout, std::move(call), serial};
}

void Group::start(const std::shared_ptr<Request>& request) {
  const Collective& collective = request->collective;
  const bool sends = collective.kind == Kind::kSend;
  const Lane lane = collective.is_transfer()
                        ? Lane{this, collective.peer, tag_of(collective) + (sends ? 0 : 1)}
                        : Lane{this, 0, tag_of(collective)};
  const std::lock_guard lock(mutex_);
  const int64_t serial =
      collective.is_transfer() ? (sends ? ++sends_ : 0) : ++collectives_[lane.tag];
  if (collective.kind == Kind::kReceive) note_receive(*this, request);
  lane.post([this, alive = shared_from_this(), request, serial, sends] {
    const Collective& posted = request->collective;
    try {
      Meeting::Attendee self = attendee(describe(*request), serial, posted.timeout);
      self.call_off = request->call_off.get_token();
      hold(posted.is_transfer() ? Meeting(std::move(self), tag_of(posted), posted.peer, sends)
                                : Meeting(std::move(self), tag_of(posted)),
           [&](Meeting& meeting) { carry_out(*request, meeting); });
    } catch (const std::exception& exception) {
      request->failure = as_error(exception);
      const bool is_unseen =
          posted.kind == Kind::kReceive && request->attend(Request::Attention::kFailedUnseen);
      if (request->exchange) request->exchange->fail(*request->failure, is_unseen);
    }
    if (posted.kind == Kind::kReceive) note_receive_ended(request);
    request->settled.fire();
  });
}

// Once the wire is broken, each later collective fails at once, and for the first reason.
void Group::hold(Meeting meeting, const std::function<void(Meeting&)>& business) {
  {
    const std::lock_guard lock(mutex_);
    if (breakdown_) throw Error(*breakdown_);
  }
  try {
    business(meeting);
  } catch (const Error& error) {
    const std::lock_guard lock(mutex_);
    if (meeting.is_broken() && !breakdown_) breakdown_ = error;
    throw;
  }
}

void Group::carry_out(Request& request, Meeting& meeting) {
  const Collective& collective = request.collective;
  engine::Exchange* exchange = request.exchange.get();
  const bool on_devices = connected_ && exchange != nullptr;
  std::optional<Error> problem;
  try {
    if (exchange != nullptr) exchange->await_operand(collective.name);
    if (exchange != nullptr && !connected_) stage(request);
  } catch (const std::exception& exception) {
    problem = as_error(exception);
  }

  // The largest and the smallest of what the ranks must know of each other.
  Dims figures = collective.sent;
  if (collective.is_transfer() && on_devices) figures = {exchange->device_id()};
  if (figures.empty()) figures = {0};
  const auto [least, most] = std::ranges::minmax(figures);
  const std::string terms = collective.terms() + (on_devices ? " on devices" : " on hosts");
  const auto [largest, negated] =
      meeting.agree(terms, problem, collective.imbalance(rank_), {most, -least});
  if (collective.kind == Kind::kReceive) request.source = meeting.peer();

  const bool is_all_to_all = collective.kind == Kind::kAllToAll;
  if ((is_all_to_all ? largest : collective.operand.elements()) == 0) {
    if (exchange != nullptr) exchange->deliver({});
  } else if (on_devices) {
    run_on_devices(collective, is_all_to_all ? Chunks{largest, -negated} : Chunks{},
                   devices_for(request, meeting, largest, -negated), meeting, *exchange);
  } else {
    run_on_hosts(request, meeting);
  }
}

Dims Group::devices_for(const Request& request, Meeting& meeting, int64_t highest, int64_t lowest) {
  const int64_t own = request.exchange->device_id();
  Dims devices;
  if (request.collective.is_transfer()) {
    const int64_t other = own == highest ? lowest : highest;
    devices = request.collective.kind == Kind::kSend ? Dims{own, other} : Dims{other, own};
  } else {
    if (devices_.empty()) devices_ = meeting.gather(own);
    devices = devices_;
    require(devices[rank_] == own, "this group has been used with another device of this rank");
  }
  Dims sorted = devices;
  std::ranges::sort(sorted);
  require(std::ranges::adjacent_find(sorted) == sorted.end(),
          "each rank needs a device of its own, but those of the collective ",
          request.site.describe(), " have ", devices);
  return devices;
}

void Group::run_on_hosts(Request& request, Meeting& meeting) {
  const Collective& collective = request.collective;
  meeting.over_wire([&] {
    if (collective.kind == Kind::kSend) {
      wire_->send(request.operand, meeting.peer(), tag_of(collective), collective.timeout);
    } else if (collective.kind == Kind::kReceive) {
      wire_->receive(request.result, meeting.peer(), tag_of(collective), collective.timeout, {});
    } else {
      wire_->exchange(collective, request.operand, request.result);
    }
  });
  if (!request.exchange) return;
  request.exchange->deliver(
      request.result.empty()
          ? pjrt::Buffer()
          : request.exchange->upload(collective.result(size()), request.result.data()));
}

void Group::stage(Request& request) const {
  const Collective& collective = request.collective;
  const size_t given = collective.has_operand() ? collective.operand.bytes() : 0;
  const size_t taken = collective.result(size()).bytes();
  const size_t offset = collective.is_in_place() ? 0 : given;
  std::byte* memory = staging_memory(offset + taken);
  request.operand = {memory, given};
  request.result = {memory + offset, taken};
  if (const engine::Value* operand = request.exchange->operand()) {
    operand->buffer().read(operand->type()->dims.size(), request.operand);
  }
}

Dims Group::seats_like(const Group& part, engine::Site site, const engine::Device& device) {
  Dims seats(size(), -1);
  if (is_rehearsed()) {  // As in a mesh, the other parts are taken to be this one, shifted.
    joint_options_ = pjrt::encode_replicas(members_);
    for (int64_t first = 0; first < size(); ++first) {
      if (seats[first] >= 0) continue;
      for (int64_t place = 0; place < part.size(); ++place) {
        seats[(first + part.members_[place]) % size()] = first * part.size() + place;
      }
    }
    return seats;
  }
  const std::string call = str("the first collective over a group of ", part.size(),
                               " under spmd_safe ", site.describe());
  hold(Meeting(attendee(call, std::ssize(teams_)), kTeams), [&](Meeting& meeting) {
    meeting.agree(str(part.size()), std::nullopt);
    joint_options_ = pjrt::encode_replicas(meeting.gather(device.id()));
    seats = meeting.gather(part.members_[0] * part.size() + part.rank_);
  });
  return seats;
}

const ir::Teams& Group::teams_like(const Group& part, engine::Site site,
                                   const engine::Device& device) {
  if (const auto found = teams_.find(part.number_); found != teams_.end()) return found->second;
  const Dims seats = seats_like(part, site, device);
  std::map<int64_t, Dims> by_first;
  for (int64_t rank = 0; rank < size(); ++rank) {
    Dims& team = by_first.try_emplace(seats[rank] / part.size(), part.size(), -1).first->second;
    team[seats[rank] % part.size()] = rank;
  }
  require(std::ssize(by_first) * part.size() == size(), "the ranks' groups ", site.describe(),
          " do not divide the world evenly, which spmd_safe needs");
  ir::Teams& teams = teams_[part.number_];
  for (auto& [first, team] : by_first) teams.push_back(std::move(team));
  return teams;
}

engine::Op Group::joint_op(const Group& part, const Collective& collective, engine::Site site,
                           const engine::Device& device) {
  const std::lock_guard lock(joint_mutex_);
  engine::Op op{.fragment = collective.lower(teams_like(part, site, device)), .site = site};
  op.joint = next_joint(site, device.id());
  return op;
}

std::shared_ptr<const engine::Joint> Group::next_joint(engine::Site site, int64_t id) {
  // The count tells a program from an equal one of the next step.
  const auto launch = [this, alive = shared_from_this(), count = ++joint_ops_, id, site](
                          Digest program, const std::optional<Error>& problem,
                          const engine::Joint::Execute& execute) {
    const std::string terms = str(program.hex(), ' ', count);
    const std::string call = str("program ", Digest::of(terms).low % 10000,
                                 " under spmd_safe, whose last collective is ", site.describe());
    hold(Meeting(attendee(call, ++joint_launches_), kJointLaunches), [&](Meeting& meeting) {
      meeting.agree(terms, problem);
      launch_in_order(meeting, id, terms, std::nullopt, execute);
    });
  };
  const auto again = [this, alive = shared_from_this(), site, id] {
    const std::lock_guard lock(joint_mutex_);
    return next_joint(site, id);
  };
  return std::make_shared<const engine::Joint>(engine::Joint{joint_options_, launch, again});
}

}  // namespace torus::collectives
