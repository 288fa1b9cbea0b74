// CANN's numbering of element types and formats.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace emulator {

enum DataType : int32_t {
  kUndefinedType = -1,
  kFloat = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUInt8 = 4,
  kInt16 = 6,
  kUInt16 = 7,
  kUInt32 = 8,
  kInt64 = 9,
  kUInt64 = 10,
  kDouble = 11,
  kBool = 12,
  kComplex64 = 16,
  kComplex128 = 17,
  kBFloat16 = 27,
  kComplex32 = 33,
};

enum Format : int32_t {
  kNCHW = 0,
  kNHWC = 1,
  kND = 2,
  kNC1HWC0 = 3,
  kFractalZ = 4,
  kHWCN = 16,
  kNDHWC = 27,
  kFractalNZ = 29,
  kNCDHW = 30,
  kNDC1HWC0 = 32,
  kFractalZ3D = 33,
  kNC = 35,
  kNCL = 47,
};

// Null or 0 for one that the emulator does not know.
const char* nameOf(DataType dtype);
const char* nameOf(Format format);
int64_t itemSize(DataType dtype);

inline bool isPrivate(Format format) {
  return format == kNC1HWC0 || format == kFractalZ || format == kFractalNZ || format == kNDC1HWC0 ||
         format == kFractalZ3D;
}

inline int64_t product(std::span<const int64_t> sizes) {
  int64_t result = 1;
  for (const int64_t size : sizes) result *= size;
  return result;
}

// Sets of element types, for stating what an operator takes.
using Dtypes = uint64_t;
constexpr Dtypes only(DataType dtype) { return Dtypes{1} << dtype; }

constexpr Dtypes F16 = only(kFloat16), BF16 = only(kBFloat16), F32 = only(kFloat),
                 F64 = only(kDouble), I8 = only(kInt8), I16 = only(kInt16), I32 = only(kInt32),
                 I64 = only(kInt64), U8 = only(kUInt8), U16 = only(kUInt16), U32 = only(kUInt32),
                 U64 = only(kUInt64), BOOL = only(kBool), C32 = only(kComplex32),
                 C64 = only(kComplex64), C128 = only(kComplex128);
constexpr Dtypes FLOATS = F16 | BF16 | F32, INDEX = I32 | I64, BYTES = I8 | U8,
                 INTS = BYTES | I16 | INDEX, WIDE_UINTS = U16 | U32 | U64, COMPLEX = C64 | C128,
                 REALS = FLOATS | F64 | INTS, STANDARD = REALS | BOOL | COMPLEX,
                 ANY = STANDARD | WIDE_UINTS | C32;

std::string namesOf(Dtypes dtypes);

}  // namespace emulator
