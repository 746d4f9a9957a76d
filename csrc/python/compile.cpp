// What the backend of `torch.compile` and `torch.tpu.mark_dynamic` need from C++.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/compiled_call.h"
#include "aten/dtypes.h"
#include "aten/padding.h"
#include "ir/function.h"
#include "pjrt/compile_options.h"
#include "python/bindings.h"
#include "python/interpreter.h"
#include "python/tapes.h"

namespace torus::python {
namespace {

namespace py = pybind11;

/// A size, its room, and whether the user chose that.
using HintTuple = std::tuple<int64_t, int64_t, bool>;

bounds::Hint hint_of(const HintTuple& hint) {
  const auto& [size, room, bounded] = hint;
  return {.size = size, .room = std::max(size, room), .declared = true, .bounded = bounded};
}

struct Region {
  static inline uint64_t count = 0;  // Guarded by the GIL.
  uint64_t number = ++count;
  engine::RegionRef region;

  Region(const pjrt::Options& xla_flags, bool is_whole)
      : region(std::make_shared<const engine::Region>(
            engine::Region{pjrt::encode_flags(xla_flags), is_whole})) {
    if (xla_flags.empty()) return;
    const engine::Compiler& compiler = aten::runtime().compiler();
    const py::gil_scoped_release no_gil;
    compiler.check_options(region->options);
  }

  py::object run(const py::function& graph, const py::list& arguments,
                 const std::vector<HintTuple>& given, bool depends_on_data, Tapes* tapes) const {
    std::vector<bounds::Hint> hints;
    std::ranges::transform(given, std::back_inserter(hints), hint_of);
    const aten::CompiledCall call(number, region, std::move(hints), depends_on_data);
    py::object results = tapes != nullptr ? tapes->run(graph, arguments) : graph(arguments);
    {
      const py::gil_scoped_release no_gil;
      call.finish();
    }
    return results;
  }
};

/// Null if `body` needs the host.
std::unique_ptr<ops::SubprogramHandle> capture(const py::function& body,
                                               const std::vector<at::Tensor>& examples) {
  aten::Capture capture;
  std::vector<at::Tensor> parameters;
  parameters.reserve(examples.size());
  for (const at::Tensor& example : examples) parameters.push_back(capture.parameter(example));
  try {
    const auto results = body(parameters).cast<std::optional<std::vector<at::Tensor>>>();
    if (!results || capture.refused()) return nullptr;
    return std::make_unique<ops::SubprogramHandle>(capture.finish(*results));
  } catch (const std::exception&) {
    if (!capture.refused()) throw;
    return nullptr;
  }
}

using Types = std::vector<std::pair<c10::ScalarType, Dims>>;

void define_kernel(std::string name, std::string text, const Types& parameters,
                   const Types& results, Dims donors) {
  ir::Function function{
      .name = std::move(name), .text = std::move(text), .donors = std::move(donors)};
  for (const auto& [dtype, dims] : parameters)
    function.parameters.push_back({aten::dtype_of(dtype), dims});
  for (const auto& [dtype, dims] : results)
    function.results.push_back({aten::dtype_of(dtype), dims});
  ir::Function::define(function);
}

}  // namespace

bool is_parameter(const at::Tensor& tensor) {
  const c10::TensorImpl* base = (tensor.is_view() ? tensor._base() : tensor).unsafeGetTensorImpl();
  // A tensor keeps its Python object alive, and that its class.
  PyObject* object = base->pyobj_slot()->load_pyobj();
  return object != nullptr &&
         !Py_IS_TYPE(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)) &&
         PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(ParameterClass)) != 0;
}

void bind_compile(py::module_& m) {
  m.def("passes_that_must_stay_off", [] {
    const bool is_cpu = aten::runtime().compiler().dialect() == ir::Dialect::kCpu;
    return is_cpu ? ir::disabled_cpu_passes(/*has_kernels=*/true) : "";
  });
  py::class_<Tapes>(m, "Tapes").def(py::init<bool>(), py::arg("is_traced"));
  py::class_<Region>(m, "Region")
      .def(py::init<const pjrt::Options&, bool>(), py::arg("xla_flags"), py::arg("is_whole"))
      .def("run", &Region::run);
  py::class_<ops::SubprogramHandle>(m, "Subprogram")
      .def_property_readonly("number", &ops::SubprogramHandle::number);
  m.def("define_kernel", define_kernel);
  m.def("capture", capture);
  m.def("call_control_flow", aten::call_control_flow, WithoutGil());
  m.def("set_lines",
        [](const py::object& code, const Lines& lines) { set_lines(code.ptr(), lines); });

  m.def("bound_for", bounds::bound_for);
  m.def(
      "pad_dimensions",
      [](const at::Tensor& tensor, const std::map<int64_t, HintTuple>& given) {
        std::map<int64_t, bounds::Hint> dimensions;
        for (const auto& [dimension, hint] : given) dimensions[dimension] = hint_of(hint);
        aten::pad_dimensions(tensor, dimensions);
      },
      WithoutGil());
  m.def(
      "mark_dynamic",
      [](const at::Tensor& tensor, int64_t dimension, const HintTuple& hint) {
        aten::mark_dynamic(tensor, dimension, hint_of(hint));
      },
      WithoutGil());
}

}  // namespace torus::python
