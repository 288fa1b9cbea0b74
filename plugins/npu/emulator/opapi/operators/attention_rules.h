// What phase one of flash attention refuses, in either direction and every version.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

// The mask that the sparse modes take, whatever the sequences' lengths.
constexpr int64_t kCompressedMask = 2048;
// The softmax statistics repeat each number this often.
constexpr int64_t kCopies = 8;

enum SparseMode { kDefault, kWholeMask, kCausalFromStart, kCausalFromEnd, kBand };

void suitsFlashAttention(const Call& call);

}  // namespace emulator
