#include "python/tapes.h"

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace torus::python {
namespace {

namespace py = pybind11;

/// Empty unless `sequence` has only plain tensors, integers, floats and None.
std::optional<aten::IValues> from_python(const py::handle& sequence) {
  if (!PyList_Check(sequence.ptr()) && !PyTuple_Check(sequence.ptr())) return std::nullopt;
  aten::IValues values;
  values.reserve(py::len(sequence));
  for (const py::handle item : sequence) {
    if (THPVariable_CheckExact(item.ptr())) {
      values.emplace_back(THPVariable_Unpack(item.ptr()));
    } else if (PyLong_CheckExact(item.ptr())) {
      int overflow = 0;
      values.emplace_back(
          static_cast<int64_t>(PyLong_AsLongLongAndOverflow(item.ptr(), &overflow)));
      if (overflow != 0) return std::nullopt;
    } else if (PyFloat_CheckExact(item.ptr())) {
      values.emplace_back(item.cast<double>());
    } else if (item.is_none()) {
      values.emplace_back();
    } else {
      return std::nullopt;
    }
  }
  return values;
}

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  return py::none();
}

py::object play(const aten::Tape& tape, const aten::IValues& arguments) {
  aten::IValues values;
  {
    const py::gil_scoped_release no_gil;
    values = tape.play(arguments);
  }
  py::list results;
  for (const c10::IValue& value : values) results.append(to_python(value));
  return results;
}

}  // namespace

py::object Tapes::run(const py::function& graph, const py::list& arguments) {
  const std::optional<aten::IValues> given = from_python(arguments);
  const auto key = given ? aten::Tape::key_for(*given) : std::nullopt;
  if (!given || !key) return graph(arguments);

  if (kinds_.size() > kMaxKinds) kinds_.clear();
  const auto [entry, is_new] = kinds_.try_emplace(*key);
  const Kind kind = entry->second;  // Another thread may clear them while this call runs.
  if (kind.tape) {
    arguments.attr("clear")();
    return play(*kind.tape, *given);
  }
  if (is_new || kind.recorded) return graph(arguments);

  aten::Tape::Recorder recorder(*given, is_traced_);
  py::object results = graph(arguments);
  const std::optional<aten::IValues> made = from_python(results);
  kinds_[*key] = {.recorded = true, .tape = made ? recorder.finish(*made) : nullptr};
  return results;
}

}  // namespace torus::python
