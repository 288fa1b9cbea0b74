// The second route: an operator written in others. It is taken only if none of them needs the CPU,
// since one fallback is cheaper than several; so a decomposition runs on trial, and is abandoned at
// the first operator that would fall back.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <functional>

#include "dispatch/call.h"

namespace devicehub {

// Operators called on a kernel's behalf are not seen by autograd, and not cast by autocast.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset};
};

// Runs torch's composite kernel for the operator.
void call_composite(const Operator& op, Stack& stack);

// The decompositions written in Python.
struct Decompositions {
  std::function<bool(const Operator&)> has;
  // Replaces the arguments with the returns, or gives false if the decomposition declines.
  std::function<bool(const Operator&, Stack&)> run;
  // Whether a caught exception is one that no route may swallow, such as KeyboardInterrupt.
  std::function<bool(const std::exception&)> is_interrupt;
};
void set_decompositions(Decompositions decompositions);

// Finishes the call, or leaves it untouched and adds the obstacle, if there was one, to `reason`.
bool try_decomposing(Call& call, const Results& expected, std::string& reason);

// To be called before any use of the CPU route: throws if a decomposition is on trial.
void abandon_trial(const Operator& op, const std::string& reason);
bool inside_decomposition();

}  // namespace devicehub
