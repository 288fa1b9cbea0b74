// Tensors and other arguments as kernels see them: shapes and numbers, never addresses.
#pragma once

#include <devicehub/plugin.h>

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "acl.h"

namespace npu {

constexpr int kMaxRank = 8;

// A set of dtypes.
using Dtypes = uint32_t;
constexpr Dtypes only(dh_dtype dtype) { return dtype < 32 ? Dtypes{1} << dtype : 0; }
constexpr Dtypes kBool = only(DH_BOOL);
constexpr Dtypes kU8 = only(DH_UINT8);
constexpr Dtypes kI8 = only(DH_INT8);
constexpr Dtypes kI16 = only(DH_INT16);
constexpr Dtypes kI32 = only(DH_INT32);
constexpr Dtypes kI64 = only(DH_INT64);
constexpr Dtypes kF16 = only(DH_FLOAT16);
constexpr Dtypes kBf16 = only(DH_BFLOAT16);
constexpr Dtypes kF32 = only(DH_FLOAT32);
constexpr Dtypes kF64 = only(DH_FLOAT64);
constexpr Dtypes kC64 = only(DH_COMPLEX64);
constexpr Dtypes kComplex = kC64 | only(DH_COMPLEX128);
constexpr Dtypes kWideUnsigned = only(DH_UINT16) | only(DH_UINT32) | only(DH_UINT64);
constexpr Dtypes kIndices = kI32 | kI64;
constexpr Dtypes kIntegers = kU8 | kI8 | kI16 | kIndices;
constexpr Dtypes kCoreFloats = kF16 | kBf16 | kF32;  // what the AI cores compute in
constexpr Dtypes kFloats = kCoreFloats | kF64;
constexpr Dtypes kIeeeFloats = kF16 | kF32 | kF64;
constexpr Dtypes kNumbers = kIntegers | kFloats;
constexpr Dtypes kReals = kNumbers | kBool;
constexpr Dtypes kAll = kReals | kComplex;

struct DtypeFacts {
  acl::DataType acl;
  int size;
  const char* name;
};
const DtypeFacts& facts(dh_dtype dtype);

// A list of up to kMaxRank integers: a shape, strides or axes. A longer one is declined.
class Dims {
 public:
  Dims() {}
  Dims(std::span<const int64_t> values);
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }
  // A negative index counts from the end.
  int64_t operator[](int index) const { return values_[index < 0 ? index + size_ : index]; }
  int64_t& operator[](int index) { return values_[index < 0 ? index + size_ : index]; }
  bool operator==(const Dims& other) const;

  void push_back(int64_t value) { insert(size_, value); }
  void insert(int index, int64_t value);
  void erase(int index);
  int64_t product() const;

 private:
  int size_ = 0;
  int64_t values_[kMaxRank];
};

struct Tensor {
  static constexpr int32_t kAbsent = -1;

  int32_t slot = kAbsent;
  int32_t storage = kAbsent;
  dh_dtype dtype = DH_FLOAT32;
  acl::Format format = acl::Format::kUndefined;  // chosen by rank unless set
  const dh_packing* packing = nullptr;
  int64_t offset = 0;
  int64_t storage_bytes = 0;
  Dims sizes;
  Dims strides;

  explicit operator bool() const { return slot != kAbsent; }
  int rank() const { return sizes.size(); }
  int64_t numel() const { return sizes.product(); }
  bool is(Dtypes dtypes) const { return (only(dtype) & dtypes) != 0; }
  bool is_contiguous() const;
  bool is_same_view(const Tensor& other) const;
  // A dimension counted from the front.
  int axis(int64_t dim) const { return dim < 0 ? dim + (rank() ? rank() : 1) : dim; }
  Dims axes() const;

  Tensor reshaped(const Dims& shape) const;  // of a contiguous tensor
  Tensor expanded(const Dims& shape) const;
  Tensor narrowed(int dim, int64_t start, int64_t length) const;
  Tensor selected(int dim, int64_t index) const;
  Tensor unsqueezed(int dim) const;
  Tensor transposed(int first = -2, int second = -1) const;
  Tensor at_least_1d() const { return rank() ? *this : unsqueezed(0); }
};

Dims contiguous_strides(const Dims& sizes);

// One argument or output of a call.
class Value {
 public:
  Value(const dh_value& value) : value_(&value) {}

  const dh_value& raw() const { return *value_; }
  bool is_none() const { return value_->kind == DH_NONE; }
  bool is_tensor() const { return value_->kind == DH_TENSOR; }
  bool is_number() const { return value_->kind >= DH_BOOLEAN && value_->kind <= DH_COMPLEX; }
  int size() const { return value_->kind == DH_LIST ? value_->length : 0; }
  Value operator[](int index) const { return value_->items[index]; }

  // None reads as an absent tensor, an empty list or string, or `otherwise`.
  Tensor tensor() const;
  Dims dims() const;
  std::string_view text() const { return is_none() ? "" : value_->string; }
  int64_t integer(int64_t otherwise = 0) const;
  double real(double otherwise = 0) const;
  bool equals(double number) const;

 private:
  const dh_value* value_;
};

}  // namespace npu
