// The second route: an operator written in others. It is taken only if none of them needs the CPU,
// since one fallback is cheaper than several; so a decomposition runs as an attempt, and is
// abandoned at the first operator that would fall back.
#pragma once

#include <functional>

#include "calls/call.h"

namespace devicehub {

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
  std::function<bool(const Call&)> fits_int32;
};
void set_decompositions(Decompositions decompositions);

// Finishes the call, or leaves it untouched and adds the obstacle, if there was one, to `reason`.
bool try_decomposing(Call& call, const Results& expected, std::string& reason);

// For a call that is about to reach the CPU, in a dtype that only CUDA has for the operator.
bool try_as_cuda_does(Call& call);

// To be called before any use of the CPU route: throws inside an attempt.
void abandon_attempt(const Operator& op, const std::string& reason);
bool inside_decomposition();

// For a plan that narrows: whether int32 holds the call's values and its results. It waits.
bool fits_int32(const Call& call);

}  // namespace devicehub
