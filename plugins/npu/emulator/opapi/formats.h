// Private formats: blocked and padded layouts of a logical tensor.
#pragma once

#include "opapi/frame.h"

namespace emulator {

// The logical tensor behind one in a private format, as a copy.
Tensor unpack(Stored stored);
void pack(const Tensor& logical, Stored stored);

}  // namespace emulator
