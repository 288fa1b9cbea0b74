// Calls the decompositions that are written in Python.
#pragma once

#include <pybind11/pybind11.h>

namespace devicehub {

// `find(operator, sparse)` gives a function or None. It is asked once for each operator.
void use_python_decompositions(pybind11::object find);

}  // namespace devicehub
