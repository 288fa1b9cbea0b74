#pragma once

#include <pybind11/pybind11.h>

namespace devicehub::distributed {

void bind_process_groups(pybind11::module_& module);

}  // namespace devicehub::distributed
