// What the operators that quantise share.
#pragma once

#include "opapi/kernel.h"

namespace emulator {

// An int32 holds this many signed numbers of 4 bits, the first in its lowest bits.
constexpr int64_t kNumbersInWord = 8;
// What a block of FRACTAL_NZ has in each row, and a vector unit moves at once.
constexpr int64_t kBlockRowBytes = 32;
constexpr Dtypes HALVES = F16 | BF16, FIXED_SCALES = I64 | U64;

inline int64_t integerArgument(const Call& call, size_t argument) {
  return call.arguments[argument].word.integer;
}

// CANN goes by the exact strides, even along an axis of one element.
bool liesTransposed(const Layout& matrices);
// The shape of a matrix's numbers. Those of an int32 are packed along its rows in memory.
Shape numbersShape(const Layout& matrices);
Tensor numbersIn(In matrices);

// Rounds to the nearest even number, and saturates. An int32 result holds numbers of 4 bits.
Tensor narrowed(In values, Dtype dtype);
// Each row with its largest magnitude at the largest number, and the scale that undoes that.
std::pair<Tensor, Tensor> quantiseRows(In rows, Dtype dtype = at::kChar);
// An output holds quantised numbers of this shape.
void holdsNumbers(const Call& call, size_t argument, Shape shape);

// The matrix unit takes a scale and an offset in one 64-bit word. A float scale is left as it is.
Tensor scaleIn(In words);
Tensor offsetIn(In words);

// A weight as floats. With a group size, each row of factors serves that many rows of numbers.
Tensor dequantised(In numbers, In scale, In offset, int64_t group_size);

// The exact product of small integers, as int32.
Tensor integerProduct(In left, In right);

// For each row, the number of the group that it is in, given where the groups end.
Tensor groupOfRows(In ends, int64_t rows);

}  // namespace emulator
