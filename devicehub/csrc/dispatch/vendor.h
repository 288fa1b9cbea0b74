// A vendor operator's gradient is recorded in Python. This spares the calls that need none.
#pragma once

#include <string>

namespace devicehub {

// The operator already has a kernel under the key Autograd.
void add_autograd_shortcut(const std::string& name);

}  // namespace devicehub
