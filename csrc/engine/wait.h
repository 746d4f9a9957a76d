#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace torus::engine {

/// Lives for the length of one long wait on a caller's thread.
class InterruptWatch {
 public:
  virtual ~InterruptWatch() = default;
  /// Throws if the user has asked to stop.
  virtual void poll() = 0;

  /// Set once, by the embedding program. Without it, waits cannot be interrupted.
  static inline std::unique_ptr<InterruptWatch> (*create)() = nullptr;
  /// How many waits have been interrupted.
  static inline std::atomic<uint32_t> count = 0;
};

/// Looks for `done()` for a moment before the caller goes to sleep. Waking a thread costs both
/// sides more than a small program takes to run.
template <class Predicate>
void linger(const Predicate& done) {
  constexpr std::chrono::microseconds kMoment{300};
  const auto end = std::chrono::steady_clock::now() + kMoment;
  while (!done() && std::chrono::steady_clock::now() < end) {
#ifdef __x86_64__
    // Yielding alone would slow a thread that shares this core.
    for (int i = 0; i < 32; ++i) __builtin_ia32_pause();
#endif
    std::this_thread::yield();
  }
}

/// Waits until `done()`. If the wait is interrupted, the exception leaves `lock` unlocked.
template <class Predicate>
void wait_interruptibly(std::unique_lock<std::mutex>& lock, std::condition_variable& changed,
                        const Predicate& done) {
  using std::chrono::milliseconds;
  if (InterruptWatch::create == nullptr) return changed.wait(lock, done);
  if (changed.wait_for(lock, milliseconds(2), done)) return;

  const auto watch = InterruptWatch::create();
  for (bool finished = false; !finished;) {
    finished = changed.wait_for(lock, milliseconds(50), done);
    lock.unlock();  // Polling takes the GIL, whose holder may want this lock.
    try {
      watch->poll();
    } catch (...) {
      ++InterruptWatch::count;
      throw;
    }
    lock.lock();
  }
}

}  // namespace torus::engine
