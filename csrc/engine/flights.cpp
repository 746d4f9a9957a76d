#include "engine/flights.h"

#include <algorithm>

#include "engine/wait.h"

namespace torus::engine {
namespace {

constexpr size_t kMaxOpsNamed = 4;
constexpr size_t kMaxCauseLength = 1200;

/// For the nth of the steps that have checks, which is `step`.
std::optional<Error> failed_check(const Flight& flight, size_t nth, size_t step) {
  const int64_t number = flight.statuses[2 * nth];
  if (number == 0) return std::nullopt;
  const ir::Fragment& fragment = *flight.checked[nth];
  const ir::Check& check = fragment.checks[number - 1];
  std::string message = check.message;
  if (const size_t at = message.find("{}"); at != std::string::npos) {
    message.replace(at, 2, std::to_string(flight.statuses[2 * nth + 1]));
  }
  return Error(check.kind,
               str(message, " (", fragment.op_name, " ", flight.sites[step].describe(), ")"));
}

bool has_failed_check(const Flight& flight) {
  for (size_t i = 0; i < flight.statuses.size(); i += 2) {
    if (flight.statuses[i] != 0) return true;
  }
  return false;
}

}  // namespace

Error blame(const Error& cause, const Plan& plan, const std::vector<Site>& sites) {
  // The ops with the largest results are the likeliest to have caused it.
  std::vector<std::pair<int64_t, size_t>> suspects;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    int64_t bytes = 0;
    for (const TypeRef& result : plan.steps[i]->results) bytes += result->bytes();
    suspects.emplace_back(-bytes, i);
  }
  std::ranges::sort(suspects);
  std::vector<std::string> named;
  for (const auto& [bytes, i] : suspects) {
    const std::string op = plan.steps[i]->op_name + " " + sites[i].describe();
    if (named.size() < kMaxOpsNamed && std::ranges::count(named, op) == 0) named.push_back(op);
  }

  std::string text = cause.what();
  if (text.size() > kMaxCauseLength) text.replace(kMaxCauseLength, std::string::npos, " [...]");
  if (plan.steps.size() == 1) return {cause.kind(), str(named[0], " failed: ", text)};
  return {cause.kind(), str("a program of ", plan.steps.size(), " ops failed: ", text,
                            "\nIts largest results come from ", ir::comma_separated(named),
                            ". TORUS_EAGER_MODE=debug stops at the op itself.")};
}

void Flights::add(std::unique_ptr<Flight> flight, std::vector<pjrt::Event> events) {
  Flight* added = flight.get();
  std::vector<std::unique_ptr<Flight>> garbage;
  {
    const std::lock_guard lock(mutex_);
    garbage.swap(retired_);
    flight->events_pending = static_cast<int>(events.size());
    bytes_ += flight->bytes;
    flights_.push_back(std::move(flight));
    retire_finished();
  }
  for (pjrt::Event& event : events) {
    std::move(event).on_ready([this, added](std::optional<Error> error) {
      const std::lock_guard lock(mutex_);
      if (!added->device_error) added->device_error = std::move(error);
      --added->events_pending;
      retire_finished();
    });
  }
}

void Flights::close(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  closed_ = ticket;
  changed_.notify_all();
}

void Flights::retire_finished() {
  while (!flights_.empty() && flights_.front()->events_pending == 0) {
    settle(*flights_.front());
    bytes_ -= flights_.front()->bytes;
    retired_.push_back(std::move(flights_.front()));
    flights_.pop_front();
    changed_.notify_all();
  }
  if (flights_.empty()) is_troubled_ = false;
}

void Flights::settle(const Flight& flight) {
  const Timestamp now = std::chrono::steady_clock::now();
  if (flight.reached) *flight.reached = now;
  if (!flight.outcome) return;
  // A device runs one program at a time, so this one began once the one before it had ended.
  const Timestamp began = std::max(flight.launched, std::exchange(last_ended_, now));
  *flight.program->seconds = std::chrono::duration<float>(now - began).count();
  if (flight.span) {
    flight.span->start = began;
    Timeline::add(std::move(*flight.span));
    last_ended_ = Timeline::Clock::now();
  }
  flight.outcome->settle(taints_of(flight));
  is_troubled_ = is_troubled_ || !flight.outcome->is_known_sound() || has_failed_check(flight);
}

std::vector<Taint> Flights::taints_of(const Flight& flight) {
  const FailureRef standing = failures_.standing(flight.owner);
  const auto is_spoiled = [](const Flight::Source& each) {
    return !each.outcome->is_known_sound();
  };
  const bool may_inherit = standing || std::ranges::any_of(flight.sources, is_spoiled);
  if (!may_inherit && !flight.device_error && !has_failed_check(flight)) return {};

  const Plan& plan = flight.program->plan;
  std::vector<Taint> inputs(plan.inputs.size());
  for (const auto& [input, outcome, place] : flight.sources) inputs[input] = outcome->taint(place);
  if (flight.device_error) {
    // The plugin repeats a failure for everything that depends on it.
    const auto lost = std::ranges::find_if(inputs, &Taint::is_lost);
    const FailureRef failure =
        lost != inputs.end()
            ? lost->failure
            : failures_.add(flight.owner, blame(*flight.device_error, plan, flight.sites));
    return std::vector<Taint>(plan.outputs.size(), {failure, /*is_lost=*/true});
  }

  const auto check = [&](size_t step) -> FailureRef {
    const auto has_checks = [](const ir::FragmentRef& each) { return !each->checks.empty(); };
    if (!has_checks(plan.steps[step])) return nullptr;
    const auto nth = std::ranges::count_if(std::span(plan.steps).first(step), has_checks);
    std::optional<Error> error = failed_check(flight, nth, step);
    return error ? failures_.add(flight.owner, std::move(*error)) : nullptr;
  };
  std::vector<Taint> taints =
      spread_failures(plan, {flight.owner, std::move(inputs), flight.follows, standing, check});
  const auto is_sound = [](const Taint& taint) { return taint.failure == nullptr; };
  return std::ranges::all_of(taints, is_sound) ? std::vector<Taint>() : taints;
}

bool Flights::has_room() const {
  // Two always fit, so that the device has its next program when it ends one.
  if (flights_.size() < 2) return true;
  float seconds = 0;
  for (size_t i = 1; i < flights_.size(); ++i) {
    if (flights_[i]->program) seconds += *flights_[i]->program->seconds;
  }
  return flights_.size() < kMaxFlights && bytes_ < kMaxBytes && seconds < kMaxSeconds;
}

void Flights::wait_for_room() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_room(); });
}

bool Flights::drain(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return flights_.empty(); });
}

bool Flights::complete(Ticket ticket) const {
  return closed_ >= ticket && (flights_.empty() || flights_.front()->ticket > ticket);
}

bool Flights::is_complete(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  return complete(ticket);
}

template <class Predicate>
void Flights::wait_until(const Predicate& done) {
  linger([&] {
    const std::lock_guard lock(mutex_);
    return done();
  });
  std::unique_lock lock(mutex_);
  wait_interruptibly(lock, changed_, done);
}

void Flights::wait(Ticket ticket) {
  wait_until([&] { return complete(ticket); });
}

void Flights::wait_until_launched(Ticket ticket) {
  wait_until([&] { return closed_ >= ticket; });
}

bool Flights::checked(Ticket ticket) const {
  return std::ranges::none_of(flights_, [&](const std::unique_ptr<Flight>& flight) {
    return flight->ticket <= ticket && (is_troubled_ || !flight->checked.empty());
  });
}

void Flights::wait_for_checks(Ticket ticket) {
  wait_until([&] { return closed_ >= ticket && checked(ticket); });
}

void Flights::block_for_checks() {
  std::unique_lock lock(mutex_);
  if (flights_.empty()) return;
  const Ticket ticket = flights_.back()->ticket;
  changed_.wait(lock, [&] { return checked(ticket); });
}

}  // namespace torus::engine
