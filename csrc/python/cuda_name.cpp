// "cuda" as a name for the device. Everybody may call it that, but only scripts and their libraries
// are told so: PyTorch's own code would reach for cuDNN, NCCL and Triton.

#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <string_view>

#include "aten/backend.h"
#include "aten/precision.h"
#include "base/linking.h"
#include "python/bindings.h"

namespace torus::python {
namespace {

namespace py = pybind11;

/// Packages, each with the modules under it. Guarded by the GIL.
std::vector<std::string>& told_the_truth() {
  static auto& instance = *new std::vector<std::string>();
  return instance;
}

bool module_sees_cuda(std::string_view name) {
  return std::ranges::none_of(told_the_truth(), [&](const std::string& package) {
    return name.starts_with(package) &&
           (name.size() == package.size() || name[package.size()] == '.');
  });
}

bool caller_sees_cuda() {
  static PyObject* const key = PyUnicode_InternFromString("__name__");
  PyObject* globals = PyEval_GetGlobals();
  if (globals == nullptr) return false;
  PyObject* name = PyDict_GetItem(globals, key);
  const char* text = name != nullptr && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : "";
  if (text == nullptr) PyErr_Clear();
  return text == nullptr || module_sees_cuda(text);
}

/// Takes the place of `c10::Device`'s constructor, the one place where PyTorch reads such a name.
void parse_device(c10::Device* device, const std::string& name) {
  const bool is_cuda = name == "cuda" || name.starts_with("cuda:");
  new (device) c10::Device(is_cuda ? "tpu" + name.substr(4) : name);
}

c10::Device as_seen(c10::Device device) {
  const bool is_renamed = device.type() == aten::kDeviceType && caller_sees_cuda();
  return is_renamed ? c10::Device(c10::kCUDA, device.index()) : device;
}

c10::Device device_in(PyObject* object) { return reinterpret_cast<THPDevice*>(object)->device; }

PyObject* type_of_device(PyObject* self, void* /*unused*/) {
  const c10::DeviceType type = as_seen(device_in(self)).type();
  return PyUnicode_FromString(c10::DeviceTypeName(type, /*lower_case=*/true).c_str());
}

PyObject* text_of_device(PyObject* self) {
  return PyUnicode_FromString(as_seen(device_in(self)).str().c_str());
}

PyObject* is_cuda(PyObject* self, void* original) {
  const at::Tensor& tensor = THPVariable_Unpack(self);
  if (tensor.is_privateuseone() && caller_sees_cuda()) Py_RETURN_TRUE;
  auto* descriptor = static_cast<PyObject*>(original);
  return Py_TYPE(descriptor)->tp_descr_get(descriptor, self, nullptr);
}

/// Python would not let `setattr` change a built-in type.
void replace_getter(const py::object& owner, const char* name, getter get) {
  auto* type = reinterpret_cast<PyTypeObject*>(owner.ptr());
  PyObject* original = py::object(owner.attr(name)).release().ptr();
  const auto descriptor = py::reinterpret_steal<py::object>(
      PyDescr_NewGetSet(type, new PyGetSetDef{name, get, nullptr, nullptr, original}));
  py::handle{type->tp_dict}[name] = descriptor;
  PyType_Modified(type);
}

void answer_to_cuda(std::vector<std::string> packages) {
  constexpr const char* kConstructor =
      "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
  for (const char* library : {"libtorch_python.so", "libtorch_cpu.so"}) {
    redirect_calls(library, kConstructor, reinterpret_cast<void*>(parse_device));
  }
  told_the_truth() = std::move(packages);
  const py::module_ torch = py::module_::import("torch");
  replace_getter(torch.attr("Tensor"), "is_cuda", is_cuda);
  replace_getter(torch.attr("device"), "type", type_of_device);
  THPDeviceType.tp_str = text_of_device;
  aten::let_cudnn_set_precision();
}

}  // namespace

void bind_cuda_name(py::module_& m) {
  m.def("answer_to_cuda", answer_to_cuda);
  m.def("module_sees_cuda", module_sees_cuda);
}

}  // namespace torus::python
