// How to carry out calls of one signature.
#pragma once

#include "dispatch/kernel_call.h"

namespace devicehub {

// A tensor of the kernel's, and where its memory comes from.
struct Slot {
  int source;      // a position in Call::tensors or, as ~position, in the fresh results
  Spec temporary;  // if defined, the kernel gets one of these in the source's place
  bool load = false;
  bool store = false;
};

struct Plan {
  enum class Step {
    kKernel,
    kNothing,    // no result has elements
    kResize,     // `out=` tensors first; the call then has another signature
    kDecompose,  // or else the CPU
    kCpu,
  };

  Step step = Step::kCpu;
  bool reused = false;  // kept in the cache
  Results results;
  std::string reason;  // why no kernel takes it
  int next_offer = 0;  // where to go on if the kernel declines on its first run
  c10::SmallVector<Slot, 3> slots;
  std::unique_ptr<KernelCall> kernel;
};

// Checks the call and chooses its route.
void make_plan(const Call& call, Plan& plan);

// Goes on to the next kernel, or the next way of presenting the call to one.
void offer_to_kernels(const Call& call, Plan& plan);

}  // namespace devicehub
