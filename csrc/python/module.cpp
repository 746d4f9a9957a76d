// `torch_torus._C`. Its types are in `_C.pyi`.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <unistd.h>

#include <cstdlib>

#include "aten/backend.h"
#include "aten/errors.h"
#include "aten/fallback_counts.h"
#include "aten/generator.h"
#include "aten/registration.h"
#include "engine/fork.h"
#include "pjrt/compile_options.h"
#include "pjrt/topology.h"
#include "python/interpreter.h"

namespace torus::python {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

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

// A compile cannot be cancelled, and would crash if the plugin's static objects were destroyed
// under it. Python has finished by now, so nothing is lost by skipping those destructors.
void stop_at_exit(int status, void* /*unused*/) {
  engine::Runtime* runtime = aten::open_runtime_or_null();
  if (engine::in_forked_child() || (runtime != nullptr && !runtime->stop())) {
    std::fflush(nullptr);
    _exit(status);
  }
}

/// The counters, once the work that has been cut has had its effect on them.
engine::Stats& settled_stats() {
  static engine::Stats none;
  engine::Runtime* runtime = aten::open_runtime_or_null();
  if (runtime == nullptr) return none;
  const py::gil_scoped_release no_gil;
  for (int i = 0; i < runtime->device_count(); ++i) runtime->device(i).wait_until_launched();
  return runtime->stats();
}

py::dict stats() {
  using py::literals::operator""_a;
  const engine::Stats& now = settled_stats();
  return py::dict("compiles"_a = now.compiles.load(),
                  "compile_seconds"_a = static_cast<double>(now.compile_nanoseconds) * 1e-9,
                  "compiled_ops"_a = now.compiled_operations.load(),
                  "cache_hits"_a = now.memory_cache_hits + now.disk_cache_hits,
                  "disk_cache_hits"_a = now.disk_cache_hits.load(),
                  "launches"_a = now.launches.load(), "host_reads"_a = now.host_reads.load(),
                  "fallbacks"_a = aten::FallbackCounts::global().snapshot());
}

engine::Device& device(int index) {
  return aten::runtime().device(aten::resolve_device(static_cast<c10::DeviceIndex>(index)));
}

void bind_runtime(py::module_& m) {
  m.def(
      "open",
      [](std::string plugin, pjrt::Options client_options, pjrt::Options xla_flags,
         const std::string& cache_directory, int64_t cache_bytes, std::string plugin_identity,
         const std::string& dump_directory) {
        aten::open({.plugin_path = std::move(plugin),
                    .client_options = std::move(client_options),
                    .compiler = {std::move(xla_flags), cache_directory, cache_bytes,
                                 std::move(plugin_identity), dump_directory}});
      },
      py::arg("plugin"), py::arg("client_options"), py::arg("xla_flags"),
      py::arg("cache_directory"), py::arg("cache_bytes"), py::arg("plugin_identity"),
      py::arg("dump_directory"), WithoutGil());
  m.def("is_open", [] { return aten::open_runtime_or_null() != nullptr; });
  m.def("in_forked_child", engine::in_forked_child);
  m.def("stop_at_exit", [] { on_exit(stop_at_exit, nullptr); });
  m.def("flush", aten::flush_all, WithoutGil());
  m.def("plugin_attributes", [] { return aten::runtime().client().plugin().attributes(); });
  m.def("device_kind", [](int index) { return device(index).kind(); });
  m.def("total_memory", [](int index) { return device(index).memory().total(); });
  m.def("memory_limit", [](int index) { return device(index).memory().limit(); });
  m.def("set_memory_limit",
        [](int index, int64_t bytes) { device(index).memory().set_limit(bytes); });
  m.def("default_generator", [](c10::DeviceIndex index) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(aten::default_generator(index)));
  });
  m.def("stats", stats);
  m.def("reset_stats", [] {
    settled_stats().reset();
    aten::FallbackCounts::global().reset();
  });
}

void bind_switches(py::module_& m) {
  aten::Switches& switches = aten::switches();
  m.def("device_count", [&] { return switches.device_count.load(); });
  m.def("set_device_count", [&](int count) { switches.device_count = count; });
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
  m.def("set_allow_fallback", [&](bool allow) { switches.allow_fallback = allow; });
  m.def("exchange_precision", [&](std::optional<int> level) -> std::optional<int> {
    const auto previous = switches.precision.exchange(
        level ? std::optional(static_cast<ir::Precision>(*level)) : std::nullopt);
    return previous ? std::optional(static_cast<int>(*previous)) : std::nullopt;
  });
}

void bind_topology(py::module_& m) {
  py::class_<pjrt::Topology>(m, "Topology")
      .def(py::init([](const std::string& plugin, const std::string& name) {
        return pjrt::Topology(pjrt::Plugin::load(plugin), name);
      }))
      .def(
          "check",
          [](const pjrt::Topology& self, const std::string& stablehlo, const pjrt::Options& flags) {
            self.check(stablehlo, pjrt::encode_compile_options(flags));
          },
          WithoutGil());
}

}  // namespace
}  // namespace torus::python

PYBIND11_MODULE(_C, m) {
  using namespace torus;
  pybind11::register_local_exception_translator(python::translate);
  aten::host() = {.open_runtime = python::open_through_python,
                  .calling_line = python::calling_line};
  engine::InterruptWatch::create = python::watch_for_interrupt;
  aten::register_kernels();

  m.def("set_library_folders", python::set_library_folders);
  python::bind_runtime(m);
  python::bind_switches(m);
  python::bind_topology(m);
}
