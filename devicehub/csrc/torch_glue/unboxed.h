// Entries with the C++ signatures of common operators. torch then does not box their arguments, and
// the core can borrow them. All other operators have the boxed entry.
#pragma once

#include <torch/library.h>

#include "calls/operator.h"

namespace devicehub {

std::optional<torch::CppFunction> unboxed_entry(Operator& op);

}  // namespace devicehub
