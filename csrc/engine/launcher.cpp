#include "engine/launcher.h"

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

bool Launcher::submit(Segment segment, int64_t turn) {
  auto [program, is_new] = compiler_.find(std::move(segment.plan), segment.bindings.sites);
  if (is_new) stats_.journal.note_compile(program->plan, segment.bindings.sites, turn);
  if (compiler_.is_dry_run()) {
    dry_run_.launch(std::move(program), segment.bindings);
    submit_marker(nullptr);
    return true;
  }
  const bool has_run = *program->has_run;
  Launch launch(std::move(program), std::move(segment.bindings));
  waiting_bytes_ += launch.bytes;
  enqueue(std::move(launch));
  return has_run;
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

void Launcher::enqueue(Launch launch) {
  {
    const std::lock_guard lock(mutex_);
    launch.ticket = ++submitted_;
    waiting_.push_back(std::move(launch));
  }
  has_work_.notify_one();
}

void Launcher::throttle() {
  if (submitted_ <= launched_ + kMaxWaiting) return;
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

void Launcher::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return runner_.is_stopping() || !waiting_.empty(); });
    if (runner_.is_stopping()) break;
    Launch launch = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();

    const Ticket ticket = launch.ticket;
    runner_.run(launch);
    waiting_bytes_ -= launch.bytes;
    launch = {};  // Inputs that nothing else holds are freed before anyone is woken.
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
