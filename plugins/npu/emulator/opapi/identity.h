#pragma once

#include "nnopbase/operator.h"

namespace emulator {

// The legacy interface's copy between any two formats.
__attribute__((visibility("default"))) const Operator& identity();

}  // namespace emulator
