// Dropout masks hold a bit for each element, set where it is kept, in whole blocks of 128.
#pragma once

#include "opapi/frame.h"

namespace emulator {

// The mask's first bits, as a bool tensor of this shape.
Tensor keptBy(const Tensor& mask, at::IntArrayRef shape);

}  // namespace emulator
