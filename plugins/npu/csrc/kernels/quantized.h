// What the kernels for quantized numbers share.
#pragma once

#include "kernel.h"

namespace npu {

// An int32 holds this many numbers of 4 bits.
constexpr int64_t kNumbersInWord = 8;
constexpr int64_t kLongestRow = 65535;
constexpr Dtypes kHalves = kF16 | kBf16;

// torch's number for the dtype, or torch_npu's, as the dtype that holds such numbers.
dh_dtype holder_of(Value wanted);
// The next output, for numbers of this shape.
Tensor make_numbers(Plan& plan, dh_dtype dtype, Dims sizes);

// CANN tells a transposed matrix by its exact strides, even along a dimension of one element.
Tensor laid_out(Plan& plan, const Tensor& matrices, bool transposed = false);
inline bool lies_transposed(const Tensor& matrices) {
  return !matrices.is_contiguous() && matrices.transposed().is_contiguous();
}

// The right factor of a product as CANN reads it. One in FRACTAL_NZ stays as it is.
struct Weight {
  Weight(Plan& plan, const Tensor& given, int64_t depth);
  Tensor tensor;
  bool transposed;
  int64_t columns;
};
// Has the core unpack the call's tensors, if any but this argument is packed.
void decline_other_formats(const Plan& plan, int weight_argument);

}  // namespace npu
