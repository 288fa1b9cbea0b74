// Calls the decompositions that are written in Python.
#include <torch/csrc/jit/python/pybind_utils.h>

#include "dispatch/decompose.h"
#include "python/bindings.h"
#include "python/convert.h"

namespace devicehub {
namespace {

py::object& find_function = *new py::object;
// By whether they are for CUDA's calls. The GIL guards them.
auto* const functions = new std::unordered_map<const Operator*, py::object>[2];

py::object function_for(const Operator& op, Source source) {
  const bool cuda = source == Source::kCuda;
  if (!functions[cuda].contains(&op)) {
    py::object function = find_function(op.name, cuda ? "cuda" : op.sparse ? "sparse" : "dense");
    functions[cuda].emplace(&op, std::move(function));
  }
  return functions[cuda].at(&op);
}

bool run(const Operator& op, Source source, Stack& stack) {
  const py::gil_scoped_acquire gil;
  py::list positional;
  py::dict keywords;
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& declared = op.schema().arguments()[i];
    if (declared.kwarg_only()) {
      keywords[declared.name().c_str()] = argument_to_python(stack[i], declared);
    } else {
      positional.append(argument_to_python(stack[i], declared));
    }
  }
  const py::object result = function_for(op, source)(*positional, **keywords);
  if (result.ptr() == Py_NotImplemented) return false;
  stack.clear();
  if (!op.destinations.empty()) return true;
  const auto& returns = op.schema().returns();
  for (size_t i = 0; i < returns.size(); ++i) {
    const py::object item = returns.size() == 1 ? result : py::object(result[py::int_(i)]);
    stack.push_back(torch::jit::toIValue(item, returns[i].type()));
  }
  return true;
}

bool int32_suffices(const Call& call) {
  const py::gil_scoped_acquire gil;
  py::dict arguments;
  for (size_t i = 0; i < call.op.input_count; ++i) {
    const c10::Argument& declared = call.op.schema().arguments()[i];
    arguments[declared.name().c_str()] = argument_to_python(call.arguments()[i], declared);
  }
  const py::object fits = py::module_::import("devicehub._core.narrowing").attr("fits");
  return fits(call.op.served_by->schema().name(), arguments).cast<bool>();
}

}  // namespace

void use_python_decompositions(py::object find) {
  find_function = std::move(find);
  set_decompositions({
      .has =
          [](const Operator& op, Source source) {
            const py::gil_scoped_acquire gil;
            return !function_for(op, source).is_none();
          },
      .run = run,
      .is_interrupt =
          [](const std::exception& error) {
            const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
            const py::gil_scoped_acquire gil;
            return raised && !raised->matches(PyExc_Exception);
          },
      .fits_int32 = int32_suffices,
  });
}

}  // namespace devicehub
