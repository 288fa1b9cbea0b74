// The wire between the ranks of a communicator that are threads of one process.
#pragma once

#include <vector>

#include "hccl/gloo.h"

namespace emulator::hccl {

// One end for each rank.
std::vector<std::shared_ptr<Wire>> connectThreads(uint32_t size);

}  // namespace emulator::hccl
