#include "aten/backend.h"

#include <ATen/Context.h>
#include <c10/util/Exception.h>

#include <set>

#include "aten/errors.h"
#include "engine/fork.h"

namespace torus::aten {
namespace {

// Never destroyed: tensors can outlive every destructor that we could order.
std::atomic<engine::Runtime*> the_runtime = nullptr;
thread_local c10::DeviceIndex the_current_device = 0;

}  // namespace

Switches& switches() {
  static Switches instance;
  return instance;
}

Host& host() {
  static Host instance;
  return instance;
}

void open(engine::Settings settings) {
  require(the_runtime == nullptr, "the TPU runtime is already open");
  settings.device_count = switches().own_device.load() ? 1 : switches().device_count.load();
  the_runtime = new engine::Runtime(std::move(settings));
  // Until then PyTorch does not ask us whether memory is pinned.
  at::globalContext().lazyInitDevice(kDeviceType);
}

engine::Runtime* open_runtime_or_null() {
  return engine::in_forked_child() ? nullptr : the_runtime.load(std::memory_order_acquire);
}

engine::Runtime& runtime() {
  if (engine::Runtime* open = open_runtime_or_null()) return *open;
  TORCH_CHECK(!engine::in_forked_child(),
              "Cannot use the TPU in a forked subprocess, since its parent had opened the device. "
              "Keep tensors on the CPU there, or use multiprocessing's 'spawn' start method.");
  host().open_runtime();
  return *the_runtime;
}

c10::DeviceIndex current_device() {
  return switches().own_device.load().value_or(the_current_device);
}

void set_current_device(c10::DeviceIndex index) { the_current_device = resolve_device(index); }

c10::DeviceIndex resolve_device(c10::DeviceIndex index) {
  if (index < 0) return current_device();
  TORCH_CHECK(index < switches().device_count, "There is no device tpu:", int{index},
              ": this process has ", switches().device_count.load(), ".");
  return switches().own_device.load().value_or(index);
}

void warn_at(engine::Site site, const std::string& message) {
  // PyTorch shows a warning later, and keeps only a pointer to its file's name.
  thread_local std::set<std::string> files;
  const engine::Site::Location location = site.location();
  const char* file = files.insert(location.file).first->c_str();
  c10::warn(
      c10::Warning(c10::UserWarning(), {"", file, location.line}, message, /*verbatim=*/true));
}

void warn_of_compiles() {
  if (const auto warning = runtime().stats().journal.take_warning()) {
    warn_at(warning->site, warning->message);
  }
}

void flush_all() {
  engine::Runtime* open = open_runtime_or_null();
  for (int i = 0; open != nullptr && i < open->device_count(); ++i) open->device(i).flush();
}

void confirm_all() {
  engine::Runtime* open = open_runtime_or_null();
  for (int i = 0; open != nullptr && i < open->device_count(); ++i) {
    translating_errors([&] { open->device(i).confirm(); });
  }
}

}  // namespace torus::aten
