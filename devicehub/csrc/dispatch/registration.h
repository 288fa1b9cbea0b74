// Takes the plugin's kernels, and puts the boxed kernel in torch's dispatcher.
#pragma once

#include <devicehub/plugin.h>

#include <string>
#include <vector>

namespace devicehub {

// Checks a table against this torch, and changes nothing until `install_operators`. Kernels for
// the operators in `disabled` are left out.
void add_kernels(const dh_kernel_api& api, const std::vector<std::string>& disabled);

// The plugin has a decomposition for this operator, so torch's composite must not bypass the core.
void add_decomposed_operator(const std::string& name);

// Drops what the two above were given, for a fresh start after a failed activation.
void forget_kernels();

bool plugin_has_kernels();

void install_operators();

}  // namespace devicehub
