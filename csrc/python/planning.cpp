// What the planner needs from C++: the record of a dry run, and compilers that run nothing.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/backend.h"
#include "aten/hollow.h"
#include "aten/storage.h"
#include "engine/estimate.h"
#include "pjrt/compile_options.h"
#include "pjrt/topology.h"
#include "python/bindings.h"

namespace torus::python {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

engine::DryRun& dry_run() { return aten::runtime().device(aten::current_device()).dry_run(); }

/// Numbers things in the order in which they are first seen, and lists a description of each.
template <class Key>
struct Table {
  std::map<Key, size_t> numbers;
  py::list rows;

  template <class Describe>
  size_t number_of(const Key& key, const Describe& describe) {
    const auto [entry, added] = numbers.try_emplace(key, numbers.size());
    if (added) rows.append(describe());
    return entry->second;
  }
};

py::dict describe_step(const ir::Fragment& step) {
  py::list products;
  for (const auto& [dtype, batch, rows, depth, columns, passes] : step.products) {
    products.append(
        py::make_tuple(name_of(dtype), size_of(dtype), batch, rows, depth, columns, passes));
  }
  const auto bytes_of = [](const std::vector<TypeRef>& types) {
    int64_t bytes = 0;
    for (const TypeRef& type : types) bytes += type->bytes();
    return bytes;
  };
  return py::dict("name"_a = step.op_name, "products"_a = products, "ranks"_a = step.ranks,
                  "input_bytes"_a = bytes_of(step.parameters),
                  "output_bytes"_a = bytes_of(step.results));
}

py::dict describe_program(const engine::Program& program, ir::Dialect dialect) {
  const engine::Plan& plan = program.plan;
  const engine::Estimate estimate = engine::estimate(plan, dry_run().is_tiled());
  py::list steps;
  std::vector<size_t> makers;  // Of each result.
  auto slot = plan.operands.begin();
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    std::set<size_t> sources;
    for (const auto end = slot + std::ssize(plan.steps[i]->parameters); slot != end; ++slot) {
      if (*slot >= 0) sources.insert(makers[*slot]);
    }
    makers.insert(makers.end(), plan.steps[i]->results.size(), i);
    const py::dict step = describe_step(*plan.steps[i]);
    step["traffic_bytes"] = estimate.traffic[i];
    step["sources"] = sources;
    steps.append(step);
  }
  const std::string text = plan.stablehlo(dialect);
  return py::dict("id"_a = Digest::of(text).hex(), "name"_a = program.name, "text"_a = text,
                  "labelled"_a = plan.stablehlo(dialect, program.sites),
                  "options"_a = py::bytes(plan.options_in(dialect)),
                  "temporary_bytes"_a = estimate.temporary_bytes, "ops"_a = steps);
}

py::dict take_rehearsal(bool is_for_cpu) {
  const ir::Dialect dialect = is_for_cpu ? ir::Dialect::kCpu : ir::Dialect::kAccelerator;
  const engine::DryRun::Record record = dry_run().take();
  Table<std::pair<uint32_t, bool>> places;
  const auto place_of = [&](engine::Site site) {
    return places.number_of({site.id, site.backward}, [&] {
      const auto& [file, line, function] = site.location();
      return py::make_tuple(file, line, site.backward, function);
    });
  };
  Table<const engine::Program*> programs;
  py::list events;
  for (const engine::DryRun::Event& event : record.events) {
    std::optional<size_t> program;
    if (event.program) {
      program = programs.number_of(event.program.get(),
                                   [&] { return describe_program(*event.program, dialect); });
    }
    std::vector<size_t> origins;
    std::ranges::transform(event.sites, std::back_inserter(origins), place_of);
    events.append(py::make_tuple(program, origins));
  }
  py::list buffers;
  for (const auto& life : record.lives) {
    buffers.append(py::make_tuple(life->bytes, static_cast<int>(life->role.load()),
                                  place_of(life->site), life->first_event, life->end_event.load()));
  }
  return py::dict("programs"_a = programs.rows, "places"_a = places.rows, "events"_a = events,
                  "buffers"_a = buffers);
}

py::list take_dry_launches(bool with_text) {
  py::list launches;
  for (const auto& [program, sites, bytes_in_use] : dry_run().take().events) {
    if (!program) continue;
    const std::string text = with_text ? program->plan.stablehlo(ir::Dialect::kAccelerator) : "";
    launches.append(py::make_tuple(text, bytes_in_use));
  }
  return launches;
}

/// Compiles for a topology, or if none is named, for the plugin's own devices.
class TargetCompiler {
 public:
  TargetCompiler(const std::string& path, const std::string& topology, const pjrt::Options& options,
                 const pjrt::Options& xla_flags)
      : options_(pjrt::encode_compile_options(xla_flags)) {
    const pjrt::Plugin& plugin = pjrt::Plugin::load(path);
    if (topology.empty()) {
      client_ = std::make_unique<pjrt::Client>(plugin, options);
    } else {
      topology_ = std::make_unique<pjrt::Topology>(plugin, topology, options);
    }
  }

  void save_to(const std::string& directory, const std::string& identity) {
    disk_ = std::make_unique<engine::DiskCache>(directory, std::numeric_limits<int64_t>::max());
    if (client_) {
      keys_ = std::make_unique<engine::CacheKeys>(
          identity, client_->platform_name(), client_->kind_of(client_->devices().at(0)), options_);
    } else {
      keys_ = std::make_unique<engine::CacheKeys>(identity, topology_->platform_name(),
                                                  topology_->device_kind(), options_);
    }
  }

  py::tuple compile(const std::string& labelled, const std::string& own_options,
                    const std::string& text) {
    pjrt::Compiled compiled;
    {
      const py::gil_scoped_release no_gil;
      compiled = inspect(labelled, options_ + own_options);
      if (disk_) {
        const std::string key = keys_->of(own_options, text);
        disk_->store(key, compiled.serialized);
        if (!disk_->load(key)) throw std::runtime_error("the cache cannot be written");
      }
    }
    return py::make_tuple(py::bytes(compiled.optimized_program), compiled.temporary_bytes,
                          compiled.added_bytes);
  }

 private:
  pjrt::Compiled inspect(const std::string& text, const std::string& options) const {
    if (topology_) return pjrt::Compiled::of(topology_->compile(text, options), disk_ != nullptr);
    const pjrt::Executable loaded = client_->compile(text, options);
    return pjrt::Compiled::of(loaded.unloaded(), disk_ != nullptr);
  }

  std::string options_;
  std::unique_ptr<pjrt::Client> client_;
  std::unique_ptr<pjrt::Topology> topology_;
  std::unique_ptr<engine::DiskCache> disk_;
  std::unique_ptr<engine::CacheKeys> keys_;
};

}  // namespace

void bind_planning(py::module_& m) {
  m.def("take_dry_launches", take_dry_launches, py::arg("with_text"));
  m.def("keep_graphs", [] { ir::Fragment::keeps_every_graph = true; });
  m.def("take_rehearsal", take_rehearsal, py::arg("is_for_cpu"));
  m.def("rehearsed_events", [] { return dry_run().event_count(); });
  m.def("set_role", [](const at::Tensor& tensor, int role) {
    aten::contents_of(tensor).set_role(static_cast<engine::Role>(role));
  });
  m.def("hollow_large_host_tensors", aten::hollow_large_host_tensors);
  py::class_<TargetCompiler>(m, "TargetCompiler")
      .def(py::init<const std::string&, const std::string&, const pjrt::Options&,
                    const pjrt::Options&>())
      .def("save_to", &TargetCompiler::save_to)
      .def("compile", &TargetCompiler::compile);
}

}  // namespace torus::python
