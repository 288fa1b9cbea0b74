// The C ABI's tables, filled in from the objects in devicehub/plugin.py. The rest of the core
// cannot tell a Python plugin from a native one, except that its exceptions pass through.
#pragma once

#include <devicehub/plugin.h>
#include <pybind11/pybind11.h>

#include "runtime/backend.h"

namespace devicehub {

namespace py = pybind11;

// Each returns the address of a table that is never freed.
uintptr_t device_table(py::object device);
uintptr_t allocator_table(py::object allocator);
uintptr_t storage_table(py::object lay_out);
uintptr_t kernel_table(py::object kernel, py::list dtype_arguments);

// What a kernel's `run` gets. The kernel can keep the object, so it is emptied when the run ends.
struct PythonLaunch {
  explicit PythonLaunch(dh_launch* launch);
  PythonLaunch(const PythonLaunch&) = delete;
  ~PythonLaunch();
  const py::object object;
};

// The allocator's buffer that holds a device address, and the offset in it.
py::tuple locate(const void* address);
py::object stream_object(dh_stream stream);

dh_table python_table(size_t size, py::object context);
bool is_python(const dh_table& table);
dh_status declined_or_rethrow(py::error_already_set& error);

inline py::handle object_at(void* pointer) { return static_cast<PyObject*>(pointer); }

// A name to keep, since looking an attribute up by a C string makes a new one each time.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// Runs a piece of the plugin with the GIL.
template <class Body>
dh_status in_python(Body body) {
  const py::gil_scoped_acquire gil;
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return DH_OK;
    } else {
      return body();
    }
  } catch (py::error_already_set& error) {
    return declined_or_rethrow(error);
  }
}

}  // namespace devicehub
