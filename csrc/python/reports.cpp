// What the engine has counted and found.

#include <pybind11/stl.h>

#include "aten/backend.h"
#include "aten/fallback_counts.h"
#include "engine/audit.h"
#include "python/bindings.h"

namespace torus::python {
namespace {

namespace py = pybind11;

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
                  "launches"_a = now.launches.load(), "uploads"_a = now.uploads.load(),
                  "host_reads"_a = now.host_reads.load(), "retries"_a = now.retries.load(),
                  "fallbacks"_a = aten::FallbackCounts::global().snapshot());
}

py::list journal() {
  py::list entries;
  for (const engine::Journal::Entry& entry : settled_stats().journal.entries()) {
    const engine::Site::Location& location = entry.site.location();
    entries.append(py::make_tuple(static_cast<int>(entry.event), location.file, location.line,
                                  entry.site.backward, entry.count, entry.details));
  }
  return entries;
}

py::list tpu_rules() {
  py::list rules;
  for (const ir::TpuRule& rule : ir::tpu_rules()) {
    rules.append(py::make_tuple(rule.name, static_cast<int>(rule.effect), rule.text, rule.source));
  }
  return rules;
}

py::list findings() {
  py::list found;
  for (const auto& [rule, op, site, backward] : settled_stats().journal.findings()) {
    const engine::Site::Location location = engine::Site{site, backward}.location();
    found.append(py::make_tuple(rule, op, location.file, location.line, backward));
  }
  return found;
}

py::tuple audit() {
  settled_stats();
  const engine::Runtime* runtime = aten::open_runtime_or_null();
  engine::Audit* running = runtime != nullptr ? runtime->compiler().audit() : nullptr;
  const auto summary = running != nullptr ? running->summary() : engine::Audit::Summary();
  const auto described = [](const std::vector<engine::Audit::Remark>& remarks) {
    py::list rows;
    for (const auto& [site, text] : remarks) rows.append(py::make_tuple(site.describe(), text));
    return rows;
  };
  return py::make_tuple(summary.agreed, described(summary.differed), described(summary.unchecked));
}

}  // namespace

void bind_reports(py::module_& m) {
  m.def("audit", audit);
  m.def("stats", stats);
  m.def("journal", journal);
  m.def("tpu_rules", tpu_rules);
  m.def("findings", findings);
  m.def("reset_stats", [] {
    settled_stats().reset();
    aten::FallbackCounts::global().reset();
  });
}

}  // namespace torus::python
