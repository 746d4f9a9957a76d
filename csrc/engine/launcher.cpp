#include "engine/launcher.h"

#include <algorithm>

#include "engine/wait.h"

namespace torus::engine {

Launcher::Launcher(const pjrt::Client& client, PJRT_Device* device, Compiler& compiler,
                   Memory& memory, Flights& flights, Stats& stats)
    : compiler_(compiler),
      memory_(memory),
      flights_(flights),
      stats_(stats),
      dry_run_(client, device, compiler, memory.ledger()),
      runner_(client, device, compiler, memory, flights, stats),
      thread_([this] { work(); }) {}

Launcher::~Launcher() {
  stop({});
  thread_.join();
  flights_.drain();
}

Launcher::Receipt Launcher::submit(Segment segment, int64_t turn) {
  auto [program, is_new] = compiler_.find(std::move(segment.plan), segment.bindings.sites);
  if (is_new) stats_.journal.note_compile(program->plan, segment.bindings.sites, turn);
  if (compiler_.is_dry_run()) {
    for (const ValueRef& output : segment.bindings.outputs) output->ticket = submitted_ + 1;
    dry_run_.launch(std::move(program), segment.bindings);
    return {enqueue({}), true};
  }
  const bool has_run = *program->has_run;
  Launch launch(std::move(program), std::move(segment.bindings));
  waiting_bytes_ += launch.bytes;
  return {enqueue(std::move(launch)), has_run};
}

void Launcher::let_overtake() { last_abandoned_ = submitted_.load(); }

// Its place must change no value, and no error or what that stops.
bool Launcher::may_overtake(const Launch& launch) const {
  if (last_abandoned_ < open_ || overtaking_.size() >= kMaxWaiting || !launch.program) return false;
  const auto is_pending = [&](const ValueRef& input) { return input->ticket > open_; };
  const Bindings& bindings = launch.bindings;
  return bindings.checked.empty() && bindings.awaited.empty() && !bindings.joint &&
         !bindings.any_follows() &&
         std::ranges::none_of(waiting_, &Bindings::any_follows, &Launch::bindings) &&
         std::ranges::none_of(launch.program->plan.inputs, &Plan::Input::is_donated) &&
         std::ranges::none_of(bindings.inputs, is_pending);
}

void Launcher::submit_marker(std::shared_ptr<Timestamp> reached, std::vector<SignalRef> awaited) {
  Launch marker;
  marker.bindings.awaited = std::move(awaited);
  marker.reached = std::move(reached);
  enqueue(std::move(marker));
}

SignalRef Launcher::signal_when_launched(Ticket ticket) {
  auto signal = std::make_shared<Signal>();
  const std::lock_guard lock(mutex_);
  if (launched_ >= ticket) {
    signal->fire();
  } else {
    watchers_.emplace(ticket, signal);
  }
  return signal;
}

Ticket Launcher::enqueue(Launch launch) {
  std::unique_lock lock(mutex_);
  const bool overtakes = may_overtake(launch);
  const Ticket ticket = launch.ticket = overtakes ? open_ : ++submitted_;
  for (const ValueRef& output : launch.bindings.outputs) output->ticket = ticket;
  (overtakes ? overtaking_ : waiting_).push_back(std::move(launch));
  lock.unlock();
  has_work_.notify_one();
  return ticket;
}

void Launcher::throttle() {
  if (submitted_ <= std::max<Ticket>(launched_, last_abandoned_) + kMaxWaiting) return;
  std::unique_lock lock(mutex_);
  wait_interruptibly(lock, progressed_, [&] { return waiting_.size() <= kMaxWaiting / 2; });
}

void Launcher::wait_until_launched() {
  std::unique_lock lock(mutex_);
  wait_interruptibly(lock, progressed_, [&] { return launched_ == submitted_; });
}

bool Launcher::stop(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  runner_.stop();
  has_work_.notify_one();
  return progressed_.wait_for(lock, patience, [&] { return stopped_; });
}

void Launcher::run(Launch& launch) {
  if (!runner_.is_stopping()) runner_.run(launch);
  waiting_bytes_ -= launch.bytes;
  launch = {};  // Inputs that nothing else holds are freed before anyone is woken.
}

void Launcher::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return runner_.is_stopping() || !waiting_.empty(); });
    if (runner_.is_stopping()) break;
    const Ticket ticket = open_;
    for (auto* source = &waiting_; !source->empty(); source = &overtaking_) {
      Launch launch = std::move(source->front());
      source->pop_front();
      lock.unlock();
      run(launch);
      lock.lock();
    }
    ++open_;
    lock.unlock();
    flights_.close(ticket);

    lock.lock();
    launched_ = ticket;
    while (!watchers_.empty() && watchers_.begin()->first <= ticket) {
      watchers_.extract(watchers_.begin()).mapped()->fire();
    }
    if (waiting_.empty() || waiting_.size() == kMaxWaiting / 2) progressed_.notify_all();
    if (!waiting_.empty()) continue;
    lock.unlock();
    linger([&] { return submitted_ > ticket; });
    lock.lock();
  }
  stopped_ = true;
  progressed_.notify_all();
}

}  // namespace torus::engine
