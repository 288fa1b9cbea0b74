// The parts of the module, each in the file of its name.
#pragma once

#include <pybind11/pybind11.h>

namespace devicehub {

void bind_activation(pybind11::module_& module);
void bind_exit(pybind11::module_& module);
void bind_launch(pybind11::module_& module);
void bind_launch_lists(pybind11::module_& module);
void bind_memory(pybind11::module_& module);
void bind_process_groups(pybind11::module_& module);
void bind_vendor_operators(pybind11::module_& module);

// `find(operator, kind)` gives a function or None. It is asked once for each operator.
void use_python_decompositions(pybind11::object find);

// Has the plugin shut down after the interpreter has gone, and before any static destructor.
void shut_down_at_exit();

}  // namespace devicehub
