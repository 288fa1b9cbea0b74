#include "nnopbase/types.h"

#include <array>

#include "runtime/api.h"

namespace emulator {
namespace {

struct Element {
  const char* name = nullptr;
  int64_t size = 0;
};

constexpr auto kElements = [] {
  std::array<Element, 64> table;
  table[kFloat] = {"FLOAT", 4};
  table[kFloat16] = {"FLOAT16", 2};
  table[kBFloat16] = {"BFLOAT16", 2};
  table[kDouble] = {"DOUBLE", 8};
  table[kInt8] = {"INT8", 1};
  table[kInt16] = {"INT16", 2};
  table[kInt32] = {"INT32", 4};
  table[kInt64] = {"INT64", 8};
  table[kUInt8] = {"UINT8", 1};
  table[kUInt16] = {"UINT16", 2};
  table[kUInt32] = {"UINT32", 4};
  table[kUInt64] = {"UINT64", 8};
  table[kBool] = {"BOOL", 1};
  table[kComplex32] = {"COMPLEX32", 4};
  table[kComplex64] = {"COMPLEX64", 8};
  table[kComplex128] = {"COMPLEX128", 16};
  return table;
}();

Element element(DataType dtype) {
  return static_cast<size_t>(dtype) < kElements.size() ? kElements[dtype] : Element{};
}

}  // namespace

const char* nameOf(DataType dtype) { return element(dtype).name; }
int64_t itemSize(DataType dtype) { return element(dtype).size; }

const char* nameOf(Format format) {
  constexpr std::pair<Format, const char*> kNames[] = {{kND, "ND"},
                                                       {kNCL, "NCL"},
                                                       {kNCHW, "NCHW"},
                                                       {kNCDHW, "NCDHW"},
                                                       {kNHWC, "NHWC"},
                                                       {kNC1HWC0, "NC1HWC0"},
                                                       {kFractalZ, "FRACTAL_Z"},
                                                       {kHWCN, "HWCN"},
                                                       {kNDHWC, "NDHWC"},
                                                       {kFractalNZ, "FRACTAL_NZ"},
                                                       {kNDC1HWC0, "NDC1HWC0"},
                                                       {kFractalZ3D, "FRACTAL_Z_3D"},
                                                       {kNC, "NC"}};
  for (const auto& [known, name] : kNames) {
    if (known == format) return name;
  }
  return nullptr;
}

std::string namesOf(Dtypes dtypes) {
  std::string names;
  for (size_t i = 0; i < kElements.size(); ++i) {
    if (dtypes >> i & 1) names += text(names.empty() ? "" : ", ", jsonString(kElements[i].name));
  }
  return "[" + names + "]";
}

}  // namespace emulator
