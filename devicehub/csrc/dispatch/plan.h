// How to carry out calls of one signature.
#pragma once

#include "dispatch/kernel_call.h"

namespace devicehub {

// A tensor of the kernel's, and where its memory comes from.
struct Slot {
  int source;              // a position in Call::tensors or, as ~position, in the fresh results
  bool temporary = false;  // the kernel gets the plan's next temporary in the source's place
  bool load = false;
  bool store = false;
};

struct Plan {
  enum class Step {
    kOffer,  // to the kernels that have not yet declined
    kKernel,
    kNothing,    // no result has elements
    kResize,     // `out=` tensors first; the call then has another signature
    kFlatten,    // a range fills an `out=` tensor of another shape, but as many elements
    kDecompose,  // or else the CPU
    kCpu,
  };

  // Checks the call and works out its results.
  Plan(const Call& call, bool reused);

  // Goes on to the next kernel that takes the call, or the next way of presenting it to one.
  void offer_to_kernels(const Call& call);

  const bool reused;  // kept in the cache
  Step step = Step::kOffer;
  std::string reason;  // why no kernel takes it
  const Results results;
  int next_offer = 0;
  c10::SmallVector<Slot, 8> slots;
  std::vector<Spec> temporaries;
  std::optional<KernelCall> kernel;
};

}  // namespace devicehub
