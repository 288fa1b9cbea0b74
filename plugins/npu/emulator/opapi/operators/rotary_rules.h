// What phase one of the rotary embeddings refuses.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

// How a cache of latent attention is laid out, and whether it has an index for each block.
struct LatentMode {
  bool paged, by_blocks, packed;
};
LatentMode latentMode(std::string_view name);

// It serves the gradient too.
void suitsRotary(const Call& call);
void suitsCachedRotary(const Call& call);
void suitsRotaryInPlace(const Call& call);
void suitsInterleavedRotary(const Call& call);
void suitsLatentCache(const Call& call);

}  // namespace emulator
