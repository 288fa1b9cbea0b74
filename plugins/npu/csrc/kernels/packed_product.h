// A product with a weight in FRACTAL_NZ, for torch's operators and for the grouped products.
#pragma once

#include "kernel.h"

namespace npu {

// The bias may be absent.
void packed_product(Plan& plan, const Tensor& left, const Tensor& right, const Tensor& bias,
                    const Tensor& out);

}  // namespace npu
