// Python's `Launch`. Every run of a kernel uses it several times, so it is a plain CPython type: a
// call through pybind11 costs as much as half the rest of an operator.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "python/bindings.h"
#include "python/convert.h"
#include "python/python_plugin.h"

namespace devicehub {
namespace {

struct LaunchObject {
  PyObject base;
  dh_launch* current;
};

PyTypeObject* launch_type = nullptr;

dh_launch*& launch_in(py::handle object) {
  return reinterpret_cast<LaunchObject*>(object.ptr())->current;
}

dh_launch& running(py::handle self) {
  TORCH_CHECK(Py_IS_TYPE(self.ptr(), launch_type) && launch_in(self),
              "A launch is valid only while its kernel runs.");
  return *launch_in(self);
}

// The core already holds the real error, and raises that in this one's place.
void check_served(dh_status status) {
  TORCH_CHECK(status == DH_OK, "The core could not serve the kernel.");
}

PyObject* card(PyObject* self, void*) {
  HANDLE_TH_ERRORS
  return PyLong_FromLong(running(self).card);
  END_HANDLE_TH_ERRORS
}

PyObject* stream(PyObject* self, void*) {
  HANDLE_TH_ERRORS
  return stream_object(running(self).stream).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* memory(PyObject* self, PyObject* argument) {
  HANDLE_TH_ERRORS
  static const py::handle slot = interned("slot"), dtype = interned("dtype"),
                          offset = interned("offset");
  const py::handle operand = argument;
  const auto* start =
      static_cast<const char*>(running(self).addresses[operand.attr(slot).cast<int>()]);
  const size_t bytes =
      operand.attr(offset).cast<size_t>() *
      c10::elementSize(static_cast<at::ScalarType>(dtype_from(operand.attr(dtype))));
  return locate(start ? start + bytes : nullptr).release().ptr();
  END_HANDLE_TH_ERRORS
}

py::tuple scratch(py::handle self, size_t bytes) {
  dh_launch& launch = running(self);
  void* address = nullptr;
  check_served(launch.scratch(&launch, bytes, &address));
  return locate(address);
}

std::pair<uint64_t, uint64_t> random(py::handle self, uint64_t increment) {
  dh_launch& launch = running(self);
  std::pair<uint64_t, uint64_t> state;
  check_served(launch.random(&launch, increment, &state.first, &state.second));
  return state;
}

py::tuple output(py::handle self, int index, py::handle dtype, const std::vector<int64_t>& shape) {
  dh_launch& launch = running(self);
  void* address = nullptr;
  check_served(launch.output(&launch, index, dtype_from(dtype), static_cast<int32_t>(shape.size()),
                             shape.data(), &address));
  return locate(address);
}

}  // namespace

PythonLaunch::PythonLaunch(dh_launch* launch)
    : object(py::reinterpret_steal<py::object>(PyType_GenericAlloc(launch_type, 0))) {
  if (!object) throw py::error_already_set();
  launch_in(object) = launch;
}

PythonLaunch::~PythonLaunch() { launch_in(object) = nullptr; }

void bind_launch(py::module_& module) {
  static PyGetSetDef properties[] = {{"card", card}, {"stream", stream}, {}};
  static PyMethodDef methods[] = {{"memory", memory, METH_O}, {}};
  static PyType_Slot slots[] = {{Py_tp_getset, properties}, {Py_tp_methods, methods}, {}};
  static PyType_Spec spec{"devicehub._bridge.Launch", sizeof(LaunchObject), 0, Py_TPFLAGS_DEFAULT,
                          slots};
  const py::handle type = PyType_FromSpec(&spec);
  if (!type) throw py::error_already_set();
  launch_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  type.attr("scratch") = py::cpp_function(scratch, py::is_method(type), py::arg("size"));
  type.attr("random") = py::cpp_function(random, py::is_method(type), py::arg("increment"));
  type.attr("output") = py::cpp_function(output, py::is_method(type), py::arg("index"),
                                         py::arg("dtype"), py::arg("shape"));
  module.attr("Launch") = type;
}

}  // namespace devicehub
