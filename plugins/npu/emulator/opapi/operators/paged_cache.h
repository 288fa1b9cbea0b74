// A paged cache holds tokens in blocks of equal size, and a table lists each sequence's blocks.
#pragma once

#include "opapi/kernel.h"

namespace emulator {

// The first `count` tokens of the blocks that `table` lists. The cache's first two axes are the
// block and the token. Only those blocks are read.
Tensor readTokens(In cache, In table, int64_t count);

}  // namespace emulator
