// A Python plugin's kernels.
#include <pybind11/complex.h>
#include <pybind11/stl.h>

#include "python/convert.h"
#include "python/python_plugin.h"

namespace devicehub {
namespace {

struct PythonKernel : dh_kernel {
  std::string op_text;
  std::optional<std::string> arguments_text;
  py::object function;
  std::vector<int> dtype_arguments;  // the C ABI passes these as numbers
};

py::handle operand_type;

// A call with a new shape or number prepares afresh, so this skips the frozen class's slow
// __init__.
py::object operand_of(const dh_tensor& tensor) {
  static const py::handle names[] = {interned("dtype"),  interned("shape"),  interned("strides"),
                                     interned("offset"), interned("format"), interned("slot")};
  const py::object fields[] = {to_python(tensor.dtype),
                               to_python(tensor.sizes, tensor.rank),
                               to_python(tensor.strides, tensor.rank),
                               py::int_(tensor.offset),
                               tensor.packing ? py::cast(tensor.packing->format) : py::none(),
                               py::int_(tensor.slot)};
  const auto operand = py::reinterpret_steal<py::object>(
      PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(operand_type.ptr()), 0));
  for (size_t i = 0; i < std::size(fields); ++i) {
    if (!operand || PyObject_GenericSetAttr(operand.ptr(), names[i].ptr(), fields[i].ptr()))
      throw py::error_already_set();
  }
  return operand;
}

py::object value_to_python(const dh_value& value) {
  switch (value.kind) {
    case DH_TENSOR:
      return operand_of(*value.tensor);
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

// Takes over what a call into Python returned.
py::object returned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

dh_status prepare(void*, const dh_kernel* entry, const dh_call* call, void** plan) {
  return in_python([&] {
    const auto& kernel = *static_cast<const PythonKernel*>(entry);
    const int first = call->output_count;
    py::tuple values(first + call->argument_count);
    for (int i = 0; i < first; ++i) values[i] = value_to_python(call->outputs[i]);
    for (int i = 0; i < call->argument_count; ++i)
      values[first + i] = value_to_python(call->arguments[i]);
    for (int i : kernel.dtype_arguments) {
      if (call->arguments[i].kind == DH_INTEGER)
        values[first + i] = to_python(static_cast<dh_dtype>(call->arguments[i].integer));
    }
    py::object run = returned(PyObject_Call(kernel.function.ptr(), values.ptr(), nullptr));
    if (!PyCallable_Check(run.ptr())) {
      ++failure_count();
      TORCH_CHECK_TYPE(false, "The kernel of ", backend.name, " for ", call->op, " returned ",
                       std::string(py::repr(run)),
                       ": return a function of the launch, which does the work.");
    }
    *plan = run.release().ptr();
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
    const PythonLaunch view(launch);
    report_result(launch, returned(PyObject_CallOneArg(object_at(plan).ptr(), view.object.ptr())));
  });
}

void release(void*, void* plan) {
  in_python([&] { object_at(plan).dec_ref(); });
}

}  // namespace

uintptr_t kernel_table(py::object kernel, py::list dtype_arguments) {
  operand_type = py::object(py::module_::import("devicehub.plugin").attr("Operand")).release();
  auto* entry = new PythonKernel{{.size = sizeof(dh_kernel),
                                  .flags = kernel.attr("takes").cast<uint32_t>(),
                                  .prepare = prepare,
                                  .run = run,
                                  .release = release},
                                 kernel.attr("op").cast<std::string>(),
                                 kernel.attr("arguments").cast<std::optional<std::string>>(),
                                 kernel.attr("prepare"),
                                 dtype_arguments.cast<std::vector<int>>()};
  entry->op = entry->op_text.c_str();
  if (entry->arguments_text) entry->arguments = entry->arguments_text->c_str();
  return reinterpret_cast<uintptr_t>(
      new dh_kernel_api{python_table(sizeof(dh_kernel_api), {}), 1, new const dh_kernel*(entry)});
}

}  // namespace devicehub
