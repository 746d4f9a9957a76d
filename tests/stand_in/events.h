#pragma once

#include <pjrt_c_api.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

namespace stand_in {

using Clock = std::chrono::steady_clock;

struct Status : std::runtime_error {
  Status(PJRT_Error_Code error_code, const std::string& message)
      : std::runtime_error(message), code(error_code) {}
  PJRT_Error_Code code;
};

using Outcome = std::optional<Status>;

/// Work that ends once, well or badly.
class Promise {
 public:
  void settle(const Outcome& outcome);
  bool is_settled();
  Outcome wait();
  /// At once if it is settled, and else on the thread that settles it.
  void then(std::function<void(const Outcome&)> callback);

 private:
  std::mutex mutex_;
  std::condition_variable settled_;
  bool is_settled_ = false;
  Outcome outcome_;
  std::vector<std::function<void(const Outcome&)>> callbacks_;
};

using PromiseRef = std::shared_ptr<Promise>;

/// A thread that runs tasks in order, for the life of the process.
class Worker {
 public:
  Worker();
  void add(std::function<void()> task);
  /// Waits until every task has run, and has let go of what it held.
  void drain();

 private:
  [[noreturn]] void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
};

}  // namespace stand_in
