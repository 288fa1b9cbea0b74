// A Python plugin's kernels.
#include <pybind11/complex.h>
#include <pybind11/stl.h>

#include "python/convert.h"
#include "python/python_plugin.h"

namespace devicehub {
namespace {

// Python's `Launch`. A kernel can keep the object, so it is emptied when the run ends.
struct PythonLaunch {
  dh_launch* current;

  dh_launch& get() const {
    TORCH_CHECK(current, "A launch is valid only while its kernel runs.");
    return *current;
  }

  // The core already holds the real error, and raises that in this one's place.
  static void check(dh_status status) {
    TORCH_CHECK(status == DH_OK, "The core could not serve the kernel.");
  }
};

py::object value_to_python(const dh_value& value) {
  switch (value.kind) {
    case DH_TENSOR: {
      const dh_tensor& tensor = *value.tensor;
      return py::module_::import("devicehub.plugin")
          .attr("Operand")(to_python(tensor.dtype), to_python(tensor.sizes, tensor.rank),
                           to_python(tensor.strides, tensor.rank), tensor.offset,
                           tensor.packing ? py::cast(tensor.packing->format) : py::none(),
                           tensor.slot);
    }
    case DH_BOOLEAN:
      return py::bool_(value.integer);
    case DH_INTEGER:
      return py::int_(value.integer);
    case DH_REAL:
      return py::float_(value.real);
    case DH_COMPLEX:
      return py::cast(std::complex(value.complex_parts[0], value.complex_parts[1]));
    case DH_STRING:
      return py::str(value.string);
    case DH_LIST: {
      py::list items;
      for (int i = 0; i < value.length; ++i) items.append(value_to_python(value.items[i]));
      return items;
    }
    default:
      return py::none();
  }
}

dh_status prepare(void*, const dh_kernel* kernel, const dh_call* call, void** plan) {
  return in_python([&] {
    py::list values;
    for (int i = 0; i < call->output_count; ++i) values.append(value_to_python(call->outputs[i]));
    for (int i = 0; i < call->argument_count; ++i)
      values.append(value_to_python(call->arguments[i]));
    *plan = object_at(kernel->data)(*values).release().ptr();
  });
}

void report_result(dh_launch* launch, const py::object& result) {
  dh_value value{};
  if (py::isinstance<py::int_>(result)) {
    value = {.kind = py::isinstance<py::bool_>(result) ? DH_BOOLEAN : DH_INTEGER,
             .integer = result.cast<int64_t>()};
  } else if (py::isinstance<py::float_>(result)) {
    value = {.kind = DH_REAL, .real = result.cast<double>()};
  }
  launch->result(launch, &value);
}

dh_status run(void*, void* plan, dh_launch* launch) {
  return in_python([&] {
    const py::object object = py::cast(PythonLaunch{launch});
    const auto expire = [](PythonLaunch* ended) { ended->current = nullptr; };
    const std::unique_ptr<PythonLaunch, decltype(expire)> valid(object.cast<PythonLaunch*>(),
                                                                expire);
    report_result(launch, object_at(plan)(object));
  });
}

void release(void*, void* plan) {
  in_python([&] { object_at(plan).dec_ref(); });
}

}  // namespace

uintptr_t kernel_table(py::list kernels) {
  auto* entries = new std::vector<const dh_kernel*>;
  for (const py::handle kernel : kernels) {
    const auto* op = new std::string(kernel.attr("op").cast<std::string>());
    entries->push_back(new dh_kernel{
        sizeof(dh_kernel), op->c_str(), nullptr, kernel.attr("takes").cast<uint32_t>(),
        py::object(kernel.attr("prepare")).release().ptr(), prepare, run, release});
  }
  return reinterpret_cast<uintptr_t>(
      new dh_kernel_api{python_table(sizeof(dh_kernel_api), {}), entries->size(), entries->data()});
}

void bind_launch(py::module_& module) {
  py::class_<PythonLaunch>(module, "Launch")
      .def_property_readonly("card", [](const PythonLaunch& self) { return self.get().card; })
      .def_property_readonly(
          "stream", [](const PythonLaunch& self) { return stream_object(self.get().stream); })
      .def("memory",
           [](const PythonLaunch& self, py::handle operand) {
             const auto* start =
                 static_cast<const char*>(self.get().addresses[operand.attr("slot").cast<int>()]);
             const size_t item_size =
                 c10::elementSize(static_cast<at::ScalarType>(dtype_from(operand.attr("dtype"))));
             return locate(start ? start + operand.attr("offset").cast<size_t>() * item_size
                                 : nullptr);
           })
      .def("scratch",
           [](const PythonLaunch& self, size_t bytes) {
             void* address = nullptr;
             self.check(self.get().scratch(self.current, bytes, &address));
             return locate(address);
           })
      .def("random",
           [](const PythonLaunch& self, uint64_t increment) {
             std::pair<uint64_t, uint64_t> state;
             self.check(self.get().random(self.current, increment, &state.first, &state.second));
             return state;
           })
      .def("output", [](const PythonLaunch& self, int index, py::handle dtype,
                        const std::vector<int64_t>& shape) {
        void* address = nullptr;
        self.check(self.get().output(self.current, index, dtype_from(dtype),
                                     static_cast<int32_t>(shape.size()), shape.data(), &address));
        return locate(address);
      });
}

}  // namespace devicehub
