// Python's side of the C ABI's types.
#pragma once

#include <devicehub/plugin.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>

namespace devicehub {

namespace py = pybind11;

inline py::object to_python(at::ScalarType dtype) {
  return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
}

inline py::object to_python(dh_dtype dtype) {
  return to_python(static_cast<at::ScalarType>(dtype));
}

inline py::tuple to_python(const int64_t* values, int count) {
  py::tuple tuple(count);
  for (int i = 0; i < count; ++i) tuple[i] = values[i];
  return tuple;
}

inline dh_dtype dtype_from(py::handle dtype) {
  if (!THPDtype_Check(dtype.ptr())) throw py::type_error("expected a torch.dtype");
  return static_cast<dh_dtype>(reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type);
}

}  // namespace devicehub
