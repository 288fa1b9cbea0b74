#include "python/bindings.h"
#include "python/convert.h"
#include "torch_glue/vendor_gradients.h"

namespace devicehub {

void bind_vendor_operators(py::module_& module) {
  module.def("add_autograd_shortcut",
             [](const std::string& name) { add_autograd_shortcut(name, nullptr); });
  module.def("add_backward_call", [](const std::string& name, const std::string& backward,
                                     std::vector<int> sources, std::vector<int> gives,
                                     py::function differentiate) {
    const auto in_python = [forward = find_handle(name).value(),
                            function = differentiate.release()](const at::Tensor& gradient,
                                                                const Stack& values) {
      const py::gil_scoped_acquire gil;
      py::list arguments;
      for (const c10::Argument& declared : forward.schema().arguments())
        arguments.append(argument_to_python(values[arguments.size()], declared));
      std::vector<at::Tensor> gradients;
      for (const py::handle each : function(gradient, arguments))
        gradients.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
      return gradients;
    };
    add_autograd_shortcut(name, new BackwardCall{name + " backward", find_handle(backward).value(),
                                                 std::move(sources), std::move(gives), in_python});
  });
}

}  // namespace devicehub
