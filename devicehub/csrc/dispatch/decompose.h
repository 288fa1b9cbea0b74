// The second route: an operator written in others. It is taken only if none of them needs the CPU,
// since one fallback is cheaper than several; so a decomposition runs on trial, and is abandoned at
// the first operator that would fall back.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <functional>

#include "dispatch/call.h"

namespace devicehub {

// Operators called on a kernel's behalf are not seen by autograd or a trace, nor cast by autocast.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset |
                                           c10::DispatchKeySet(c10::DispatchKey::Tracer)};
};

// Runs torch's composite kernel for the operator.
void call_composite(const Operator& op, Stack& stack);

// Where a decomposition comes from: torch, the core's or the plugin's Python, or the core's
// definitions of the calls that only CUDA takes.
enum class Source { kComposite, kPython, kCuda };

// The decompositions written in Python.
struct Decompositions {
  std::function<bool(const Operator&, Source)> has;
  // Replaces the arguments with the returns, or gives false if the decomposition declines.
  std::function<bool(const Operator&, Source, Stack&)> run;
  // Whether a caught exception is one that no route may swallow, such as KeyboardInterrupt.
  std::function<bool(const std::exception&)> is_interrupt;
};
void set_decompositions(Decompositions decompositions);

// Finishes the call, or leaves it untouched and adds the obstacle, if there was one, to `reason`.
bool try_decomposing(Call& call, const Results& expected, std::string& reason);

// For a call that is about to reach the CPU, in a dtype that only CUDA has for the operator.
bool try_as_cuda_does(Call& call);

// To be called before any use of the CPU route: throws if a decomposition is on trial.
void abandon_trial(const Operator& op, const std::string& reason);
bool inside_decomposition();

}  // namespace devicehub
