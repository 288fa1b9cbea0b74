// Takes the plugin's kernels, and puts the boxed kernel in torch's dispatcher.
#pragma once

#include <c10/core/ScalarType.h>
#include <devicehub/plugin.h>

#include <string>
#include <vector>

namespace devicehub {

// Checks a table against this torch, and changes nothing until `install_operators`. Kernels for
// the operators in `disabled` are left out.
void add_kernels(const dh_kernel_api& api, const std::vector<std::string>& disabled);

// The plugin has a decomposition for this operator, so torch's composite must not bypass the core.
void add_decomposed_operator(const std::string& name);

// Calls in these dtypes, which the operator's CPU kernel lacks, have a definition in the core.
void add_cuda_dtypes(const std::string& name, const std::vector<c10::ScalarType>& dtypes);

// Drops what add_kernels and add_decomposed_operator were given, for a fresh start after a failed
// activation.
void forget_kernels();

// These, the operators that have a kernel or a shape rule, and the variants of all.
std::vector<std::string> served_operators(std::vector<std::string> decomposed);

void install_operators();

}  // namespace devicehub
