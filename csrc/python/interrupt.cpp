#include <pybind11/pybind11.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "aten/origin.h"
#include "python/interpreter.h"

namespace torus::python {
namespace {

[[noreturn]] void throw_pending_exception() {
  python_error error;
  error.persist();
  throw std::move(error);
}

/// On the main thread, Python's own handlers run.
class MainThreadWatch final : public engine::InterruptWatch {
 public:
  void poll() override {
    if (Py_IsInitialized() == 0) return;
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw_pending_exception();
  }
};

/// During backward the main thread is blocked inside autograd and runs no handler. So the signal
/// is taken here, and ends the backward pass with the exception that Python would have raised.
class BackwardWatch final : public engine::InterruptWatch {
 public:
  BackwardWatch() {
    struct sigaction ours{};
    ours.sa_handler = [](int /*signal*/) { interrupted = true; };
    sigaction(SIGINT, &ours, &previous_);
  }
  BackwardWatch(const BackwardWatch&) = delete;
  BackwardWatch& operator=(const BackwardWatch&) = delete;

  ~BackwardWatch() override {
    sigaction(SIGINT, &previous_, nullptr);
    if (interrupted.exchange(false)) kill(getpid(), SIGINT);
    active = false;
  }

  void poll() override {
    if (!interrupted.exchange(false)) return;
    const pybind11::gil_scoped_acquire gil;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw_pending_exception();
  }

  static inline std::atomic<bool> active = false;

 private:
  static inline std::atomic<bool> interrupted = false;
  struct sigaction previous_{};
};

bool has_default_handler() {
  const pybind11::gil_scoped_acquire gil;
  const auto signal = pybind11::module_::import("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

}  // namespace

std::unique_ptr<engine::InterruptWatch> watch_for_interrupt() {
  if (aten::in_backward() && has_default_handler() && !BackwardWatch::active.exchange(true)) {
    return std::make_unique<BackwardWatch>();
  }
  return std::make_unique<MainThreadWatch>();
}

}  // namespace torus::python
