// Adapts a call to the form that one kernel's flags ask for.
#pragma once

#include <bitset>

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
  bool narrows = false;  // the kernel gets int32 for int64, so each call's values must be checked
};

// The dtypes that the plugin says it lacks, which no kernel is shown.
inline std::bitset<static_cast<size_t>(at::ScalarType::NumOptions)> missing_dtypes;
inline bool is_missing(at::ScalarType dtype) { return missing_dtypes[static_cast<size_t>(dtype)]; }

struct KernelAnswer {
  bool accepted = false;
  bool used_formats = false;
  bool used_host_scalars = false;
};

// Fills in the slots and temporaries, and prepares `adapted.kernel`.
KernelAnswer adapt(const Call& call, const Results& results, uint32_t flags, AdaptedCall& adapted);

}  // namespace devicehub
