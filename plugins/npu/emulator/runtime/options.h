// The options that clients set for the whole process.
#pragma once

namespace emulator {

bool isDeterministic();

}  // namespace emulator
