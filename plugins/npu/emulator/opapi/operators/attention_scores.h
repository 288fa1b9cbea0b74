// What attention for training and for inference share: their layouts and their masks. A mask is
// true where attention is forbidden: the opposite of torch's.
#pragma once

#include "opapi/kernel.h"
#include "opapi/operators/attention_rules.h"

namespace emulator {

// A view with axes batch, head, position, feature. The letters of a layout name those axes B, N, S
// and D. H is N and D in one, and T is the positions of a single batch.
Tensor byHeads(In x, Text layout, int64_t count);

struct Sparsity {
  int64_t mode, before, after;

  // Where the mask or the mode forbids attention, for this many queries and keys.
  Tensor forbidden(In mask, int64_t rows, int64_t columns) const;
  // Whether the mode alone leaves a query no key. CANN then zeroes such rows unasked.
  bool emptiesRows(int64_t rows, int64_t columns) const;

 private:
  // For each query, the first and the last key of its band.
  std::pair<Tensor, Tensor> band(int64_t rows, int64_t columns) const;
  Tensor outsideBand(int64_t rows, int64_t columns) const;
};

// What a forbidden score becomes. It is finite, so a row with no key gives the values' mean.
constexpr float kForbiddenScore = std::numeric_limits<float>::lowest();

}  // namespace emulator
