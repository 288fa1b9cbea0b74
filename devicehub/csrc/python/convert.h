// Python's side of the C ABI's types, and of operators' arguments.
#pragma once

#include <devicehub/plugin.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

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

inline py::object argument_to_python(const c10::IValue& value, const c10::Argument& declared) {
  c10::TypePtr type = declared.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (value.isNone()) return py::none();
  switch (type->kind()) {
    case c10::TypeKind::ScalarTypeType:
      return to_python(value.toScalarType());
    case c10::TypeKind::LayoutType:
      return py::reinterpret_borrow<py::object>(
          reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
    case c10::TypeKind::MemoryFormatType:
      return py::reinterpret_borrow<py::object>(
          torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
    default:
      return torch::jit::toPyObject(value);
  }
}

inline dh_dtype dtype_from(py::handle dtype) {
  if (!THPDtype_Check(dtype.ptr())) throw py::type_error("expected a torch.dtype");
  return static_cast<dh_dtype>(reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type);
}

}  // namespace devicehub
