#include "events.h"

#include <sys/prctl.h>

#include <thread>
#include <utility>

namespace stand_in {

void Promise::settle(const Outcome& outcome) {
  std::unique_lock lock(mutex_);
  outcome_ = outcome;
  is_settled_ = true;
  const auto callbacks = std::exchange(callbacks_, {});
  settled_.notify_all();
  lock.unlock();
  for (const auto& callback : callbacks) callback(outcome);
}

bool Promise::is_settled() {
  const std::lock_guard lock(mutex_);
  return is_settled_;
}

Outcome Promise::wait() {
  std::unique_lock lock(mutex_);
  settled_.wait(lock, [&] { return is_settled_; });
  return outcome_;
}

void Promise::then(std::function<void(const Outcome&)> callback) {
  std::unique_lock lock(mutex_);
  if (!is_settled_) return callbacks_.push_back(std::move(callback));
  const Outcome outcome = outcome_;
  lock.unlock();
  callback(outcome);
}

Worker::Worker() {
  std::thread([this] { work(); }).detach();
}

void Worker::add(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_all();
}

void Worker::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return tasks_.empty(); });
}

void Worker::work() {
  prctl(PR_SET_TIMERSLACK, 1);  // Linux would add 50 µs to each delay.
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !tasks_.empty(); });
    {
      const std::function<void()> task = std::exchange(tasks_.front(), nullptr);
      lock.unlock();
      task();
    }
    lock.lock();
    tasks_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace stand_in
