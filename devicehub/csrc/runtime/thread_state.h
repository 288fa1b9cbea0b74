// All that the per-operator path keeps per thread, together, so that one lookup finds it.
#pragma once

#include <cstdint>
#include <exception>

#include "runtime/backend.h"

namespace devicehub {

struct ThreadState {
  int card = 0;
  std::array<uint8_t, kMaxCards> stream{};  // the current one of each card
  // Set while only shapes are worked out: tensors get no memory and kernels do not run.
  bool inferring_shapes = false;
  int worst_route = -1;
  // Rises whenever the host learns of a tensor's values, or a generator advances.
  uint64_t observations = 0;
  std::array<uint64_t, kMaxCards> pool{};  // the MemPool that is in use on each card, or 0
};

inline constinit thread_local ThreadState thread_state;

// Ends shape inference that asks for a tensor's values.
struct ShapeDependsOnData : std::exception {};

}  // namespace devicehub
