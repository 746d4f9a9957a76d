#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

namespace torus::python {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

void bind_compile(pybind11::module_& m);
void bind_cuda_name(pybind11::module_& m);
void bind_distributed(pybind11::module_& m);
void bind_reports(pybind11::module_& m);
void bind_planning(pybind11::module_& m);

/// Whether it is a `torch.nn.Parameter`, or a view of one. The caller need not hold the GIL.
bool is_parameter(const at::Tensor& tensor);

}  // namespace torus::python
