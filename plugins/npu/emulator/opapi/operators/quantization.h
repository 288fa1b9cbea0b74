// What the operators that quantize share.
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

// Whether a tensor, or the first of a list, is there. One of shape [0] stands for an absent one.
bool hasMembers(const Call& call, size_t argument);

// The arguments' dtypes must be those of one of the rows, in which kNone allows an absent one.
constexpr Dtypes kNone = Dtypes{1} << 63;
void requireDtypes(const Call& call, std::initializer_list<size_t> arguments,
                   std::initializer_list<std::initializer_list<Dtypes>> rows, Text names);

// An undefined tensor for one that is absent.
inline Tensor unlessEmpty(Opt tensor) { return tensor && tensor->numel() ? *tensor : Tensor(); }

// CANN goes by the exact strides, even along an axis of one element.
bool liesTransposed(const Layout& matrices);
// The shape of a matrix's numbers. Those of an int32 are packed along its rows in memory.
Shape numbersShape(const Layout& matrices);
Tensor numbersIn(In matrices);
// The numbers in words, along the last axis.
Tensor nibbles(In words);

inline int64_t largestNumber(Dtype dtype) { return dtype == at::kInt ? 7 : 127; }

// Rounds to the nearest even number, and saturates. An int32 result holds numbers of 4 bits.
Tensor narrowed(In values, Dtype dtype);
// Each row with its largest magnitude at the largest number, and the scale that undoes that.
std::pair<Tensor, Tensor> quantizeRows(In rows, Dtype dtype = at::kChar);
// An output holds quantized numbers of this shape.
void holdsNumbers(const Call& call, size_t argument, Shape shape);

// The matrix unit takes a scale and an offset in one 64-bit word: the upper 19 bits of a float32,
// an offset of 9 bits, and a mark for signed results.
constexpr int64_t kScaleBits = 0xFFFFE000, kOffsetShift = 37, kSignedMark = int64_t{1} << 46;
// As float32, also of a float scale.
Tensor scaleIn(In words);
// As int8. The card adds the offset that a word holds, and torch_npu passes it a second time.
Tensor requantized(In values, In words, In offset);

// A weight as float32, rounded as the card does: at each step in float16, and once in bfloat16.
Tensor dequantized(In weight, In scale, In offset, int64_t group_size);

// What turns a product of small integers into its result. Any of them may be undefined.
struct Scaling {
  // A matrix of scales has a row for each group of the weight's rows.
  Tensor scale, offset, bias, by_token;
  // Against a weight of 4 bits the card takes 8 off each int8, and this is to put it back.
  Tensor correction;
};
Tensor scaledProduct(In x, In weight, const Scaling& scaling, Dtype dtype);

// SwiGLU over the halves of each row.
Tensor gatedHalves(In x, bool activate_left);

// Where the groups end, given that (type 0) or their sizes (type 1).
Shape groupEnds(In list, int64_t list_type, int64_t rows);
// For each row up to the end of the last group, the number of its group.
Tensor groupOfRows(Ints ends);

}  // namespace emulator
