// A graph capture in progress: the streams that take part in it, and what it has gathered.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBase.h>

#include "runtime/streams.h"

namespace devicehub {

// A graph reads a generator's state from device memory, which each replay first brings up to date.
struct GraphGenerator {
  at::Generator generator;
  at::TensorBase seed;
  at::TensorBase offset;
  uint64_t increment = 0;  // of one whole replay
};

struct Capture {
  uint64_t pool;
  std::vector<GraphGenerator> generators;
  std::vector<c10::Storage> host_memory;  // that the graph's copies read or write

  // Advances the generator within the graph. The second result is what this call adds to `offset`.
  std::pair<const GraphGenerator&, uint64_t> draw(const std::optional<at::Generator>& generator,
                                                  int card, uint64_t increment);
};

}  // namespace devicehub
