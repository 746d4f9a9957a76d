// `torch_torus._C`. Its types are in `_C.pyi`.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <unistd.h>

#include <cstdlib>

#include "aten/autograd_threads.h"
#include "aten/backend.h"
#include "aten/backward.h"
#include "aten/distance.h"
#include "aten/errors.h"
#include "aten/generator.h"
#include "aten/precision.h"
#include "aten/registration.h"
#include "aten/xla_name.h"
#include "engine/ahead.h"
#include "engine/audit.h"
#include "engine/fork.h"
#include "python/bindings.h"
#include "python/interpreter.h"

namespace torus::python {
namespace {

namespace py = pybind11;

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param)
  try {
    aten::translating_errors([&] { std::rethrow_exception(exception); });
  } catch (const py::builtin_exception&) {
    throw;
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

void open_through_python() {
  const py::gil_scoped_acquire gil;
  py::module_::import("torch_torus._runtime").attr("open_runtime")();
}

bool has_failed_unnoticed = false;

/// If there are any, the process will not exit with status 0.
std::vector<std::string> unreported_errors() {
  std::vector<std::string> messages;
  engine::Runtime* runtime = aten::open_runtime_or_null();
  for (int i = 0; runtime != nullptr && i < runtime->device_count(); ++i) {
    for (const Error& error : runtime->device(i).unreported_errors()) {
      messages.emplace_back(error.what());
    }
  }
  has_failed_unnoticed = !messages.empty();
  return messages;
}

// A compile cannot be cancelled, and would crash if the plugin's static objects were destroyed
// under it. Python has finished by now, so nothing is lost by skipping those destructors.
void stop_at_exit(int status, void* /*unused*/) {
  engine::Runtime* runtime = aten::open_runtime_or_null();
  if (engine::in_forked_child() || (runtime != nullptr && !runtime->stop()) ||
      has_failed_unnoticed) {
    std::fflush(nullptr);
    _exit(status == 0 && has_failed_unnoticed ? 1 : status);
  }
}

// Exit handlers run newest first, and a running compile goes on adding destructors of its own.
// Only the objects of the exiting thread are destroyed earlier than all of them.
struct StopFirstAtExit {
  ~StopFirstAtExit() { on_exit(stop_at_exit, nullptr); }
};

engine::Device& device(int index) {
  return aten::runtime().device(aten::resolve_device(static_cast<c10::DeviceIndex>(index)));
}

void bind_runtime(py::module_& m) {
  py::class_<engine::CompilerSettings>(m, "CompilerSettings")
      .def(py::init([](pjrt::Options xla_flags, const std::string& cache_directory,
                       int64_t cache_bytes, bool cache_is_private, std::string plugin_identity,
                       const std::string& dump_directory, bool dry_run) {
             return engine::CompilerSettings{
                 std::move(xla_flags), cache_directory, cache_bytes,     std::move(plugin_identity),
                 dump_directory,       dry_run,         cache_is_private};
           }),
           py::arg("xla_flags"), py::arg("cache_directory"), py::arg("cache_bytes"),
           py::arg("cache_is_private"), py::arg("plugin_identity"), py::arg("dump_directory"),
           py::arg("dry_run"))
      .def("audit_on", [](engine::CompilerSettings& self, std::string plugin,
                          engine::CompilerSettings compiler) {
        self.audit = std::make_shared<engine::Audit>(
            engine::AuditSettings{std::move(plugin), std::move(compiler), aten::distance_between});
      });
  m.def(
      "open",
      [](std::string plugin, pjrt::Options client_options, engine::CompilerSettings compiler,
         const std::string& xprof_directory) {
        aten::open({.plugin_path = std::move(plugin),
                    .client_options = std::move(client_options),
                    .compiler = std::move(compiler),
                    .xprof_directory = xprof_directory});
      },
      WithoutGil());
  m.def("is_open", [] { return aten::open_runtime_or_null() != nullptr; });
  m.def("in_forked_child", engine::in_forked_child);
  m.def("stop_at_exit", [] { thread_local const StopFirstAtExit registered; });
  m.def(
      "flush",
      [](int index) {
        if (aten::open_runtime_or_null() != nullptr) device(index).flush();
      },
      WithoutGil());
  m.def("confirm", aten::confirm_all, WithoutGil());
  m.def("unreported_errors", unreported_errors, WithoutGil());
  m.def("upload_ahead_on_this_thread", [] { engine::uploads_ahead() = true; });
  m.def("note_new_data", [](int index) { device(index).note_new_data(); }, WithoutGil());
  m.def("put_off_autograd_threads", aten::put_off_autograd_threads);
  m.def("start_autograd_threads", aten::start_autograd_threads);
  m.def("answer_to_xla", aten::answer_to_xla);
  m.def("plugin_attributes", [] { return aten::runtime().client().plugin().attributes(); });
  m.def("device_kind", [](int index) { return device(index).kind(); });
  m.def("device_attributes", [](int index) { return device(index).attributes(); });
  m.def("total_memory", [](int index) { return device(index).memory().total(); });
  m.def("memory_limit", [](int index) { return device(index).memory().limit(); });
  m.def("set_memory_limit",
        [](int index, int64_t bytes) { device(index).memory().set_limit(bytes); });
  m.def("default_generator", [](c10::DeviceIndex index) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(aten::default_generator(index)));
  });
}

void bind_switches(py::module_& m) {
  aten::Switches& switches = aten::switches();
  m.def("device_count", [&] { return switches.device_count.load(); });
  m.def("set_devices", [&](int count, std::optional<c10::DeviceIndex> own) {
    switches.device_count = count;
    switches.own_device = own;
  });
  m.def("mode", [&] { return static_cast<int>(switches.mode.load()); });
  m.def(
      "set_mode",
      [&](int mode) {
        switches.mode = static_cast<engine::Mode>(mode);
        aten::flush_all();
      },
      WithoutGil());
  m.def("check_nans", [&] { return switches.check_nans.load(); });
  m.def("set_check_nans", [&](bool check) { switches.check_nans = check; });
  m.def("emulate_precision", [&] { return switches.emulate_precision.load(); });
  m.def("set_emulate_precision", [&](bool emulate) { switches.emulate_precision = emulate; });
  m.def("dynamic_shapes", [&] { return switches.dynamic_shapes.load(); });
  m.def("set_dynamic_shapes", [&](bool on) { switches.dynamic_shapes = on; });
  m.def("set_poison_padding", [&](bool on) { switches.poison_padding = on; });
  m.def("set_allow_fallback", [&](bool allow) { switches.allow_fallback = allow; });
  m.def("set_hardware", [&](const std::string& platform) {
    using enum aten::Hardware;
    switches.hardware = platform == "tpu" ? kTpu : platform == "cpu" ? kHost : kOther;
    if (platform == "tpu") device(-1).dry_run().pad_to_tiles();
  });
  m.def("chosen_precision", [] { return static_cast<int>(aten::chosen_precision()); });
  m.def("set_precision_if_unset",
        [](int level) { aten::set_precision_if_unset(static_cast<ir::Precision>(level)); });
  m.def("exchange_precision", [&](std::optional<int> level) -> std::optional<int> {
    const auto previous = switches.precision.exchange(
        level ? std::optional(static_cast<ir::Precision>(*level)) : std::nullopt);
    return previous ? std::optional(static_cast<int>(*previous)) : std::nullopt;
  });
}

}  // namespace
}  // namespace torus::python

PYBIND11_MODULE(_C, m) {
  using namespace torus;
  pybind11::register_local_exception_translator(python::translate);
  aten::host() = {.open_runtime = python::open_through_python,
                  .calling_line = python::calling_line,
                  .is_parameter = python::is_parameter};
  engine::Strand::find_employer = aten::employer_of_backward;
  engine::InterruptWatch::create = python::watch_for_interrupt;
  aten::register_kernels();

  m.def("set_library_folders", python::set_library_folders);
  python::bind_runtime(m);
  python::bind_reports(m);
  python::bind_switches(m);
  python::bind_planning(m);
  python::bind_compile(m);
  python::bind_cuda_name(m);
  python::bind_distributed(m);
}
