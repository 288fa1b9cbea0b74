// Adapts a call to the form that one kernel's flags ask for.
#pragma once

#include "plans/kernel_call.h"

namespace devicehub {

// A tensor of the kernel's, and where its memory comes from.
struct Slot {
  int source;              // a position in Call::tensors or, as ~position, in the fresh results
  bool temporary = false;  // the kernel gets the plan's next temporary in the source's place
  bool load = false;
  bool store = false;
};

struct AdaptedCall {
  c10::SmallVector<Slot, 8> slots;
  std::vector<Spec> temporaries;
  std::optional<KernelCall> kernel;
};

struct KernelAnswer {
  bool accepted = false;
  bool used_formats = false;
  bool used_host_scalars = false;
};

// Fills in the slots and temporaries, and prepares `adapted.kernel`.
KernelAnswer adapt(const Call& call, const Results& results, uint32_t flags, AdaptedCall& adapted);

}  // namespace devicehub
