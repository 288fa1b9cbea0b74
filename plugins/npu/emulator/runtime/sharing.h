// Needs the runtime's lock.
#pragma once

namespace emulator {

// Whether another process may be watching some of this one's device memory.
bool sharesMemory();

}  // namespace emulator
