#include "tensor.h"

#include <algorithm>
#include <array>

#include "errors.h"

namespace npu {
namespace {

using enum acl::DataType;

constexpr DtypeFacts kUnknown{kUndefined, 0, "this dtype"};

constexpr auto kFacts = [] {
  std::array<DtypeFacts, 32> table;
  table.fill(kUnknown);
  table[DH_BOOL] = {acl::DataType::kBool, 1, "bool"};
  table[DH_UINT8] = {kUint8, 1, "uint8"};
  table[DH_UINT16] = {kUint16, 2, "uint16"};
  table[DH_UINT32] = {kUint32, 4, "uint32"};
  table[DH_UINT64] = {kUint64, 8, "uint64"};
  table[DH_INT8] = {kInt8, 1, "int8"};
  table[DH_INT16] = {kInt16, 2, "int16"};
  table[DH_INT32] = {kInt32, 4, "int32"};
  table[DH_INT64] = {kInt64, 8, "int64"};
  table[DH_FLOAT16] = {kFloat16, 2, "float16"};
  table[DH_BFLOAT16] = {kBfloat16, 2, "bfloat16"};
  table[DH_FLOAT32] = {kFloat, 4, "float32"};
  table[DH_FLOAT64] = {kDouble, 8, "float64"};
  table[DH_COMPLEX64] = {kComplex64, 8, "complex64"};
  table[DH_COMPLEX128] = {kComplex128, 16, "complex128"};
  return table;
}();

void check_rank(size_t rank) {
  decline_if(rank > kMaxRank, "CANN's operators take at most 8 dimensions");
}

}  // namespace

const DtypeFacts& facts(dh_dtype dtype) { return only(dtype) ? kFacts[dtype] : kUnknown; }

Dims::Dims(std::span<const int64_t> values) {
  check_rank(values.size());
  for (int64_t value : values) values_[size_++] = value;
}

bool Dims::operator==(const Dims& other) const {
  return std::equal(begin(), end(), other.begin(), other.end());
}

void Dims::insert(int index, int64_t value) {
  check_rank(size_ + 1);
  std::copy_backward(values_ + index, values_ + size_, values_ + size_ + 1);
  values_[index] = value;
  ++size_;
}

void Dims::erase(int index) {
  std::copy(values_ + index + 1, values_ + size_, values_ + index);
  --size_;
}

int64_t Dims::product() const {
  int64_t result = 1;
  for (int64_t value : *this) result *= value;
  return result;
}

Dims contiguous_strides(const Dims& sizes) {
  Dims strides = sizes;
  int64_t step = 1;
  for (int dim = sizes.size() - 1; dim >= 0; --dim) {
    strides[dim] = step;
    step *= std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

bool Tensor::is_contiguous() const {
  int64_t step = 1;
  for (int dim = rank() - 1; dim >= 0; --dim) {
    if (sizes[dim] != 1 && strides[dim] != step) return numel() == 0;
    step *= sizes[dim];
  }
  return true;
}

bool Tensor::is_same_view(const Tensor& other) const {
  return storage == other.storage && dtype == other.dtype && offset == other.offset &&
         sizes == other.sizes && strides == other.strides;
}

Dims Tensor::axes() const {
  Dims all;
  for (int dim = 0; dim < rank(); ++dim) all.push_back(dim);
  return all;
}

Tensor Tensor::reshaped(const Dims& shape) const {
  if (!*this) return {};
  Tensor view = *this;
  view.sizes = shape;
  view.strides = contiguous_strides(shape);
  return view;
}

Tensor Tensor::expanded(const Dims& shape) const {
  Tensor view = *this;
  while (view.rank() < shape.size()) view = view.unsqueezed(0);
  decline_if(view.rank() != shape.size(), "the shapes do not broadcast");
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (view.sizes[dim] == shape[dim]) continue;
    decline_if(view.sizes[dim] != 1, "the shapes do not broadcast");
    view.strides[dim] = 0;
  }
  view.sizes = shape;
  return view;
}

Tensor Tensor::narrowed(int dim, int64_t start, int64_t length) const {
  Tensor view = *this;
  view.offset += start * strides[dim];
  view.sizes[dim] = length;
  return view;
}

Tensor Tensor::selected(int dim, int64_t index) const {
  Tensor view = narrowed(dim, index, 1);
  view.sizes.erase(axis(dim));
  view.strides.erase(axis(dim));
  return view;
}

Tensor Tensor::unsqueezed(int dim) const {
  if (!*this) return {};
  if (dim < 0) dim += rank() + 1;
  Tensor view = *this;
  view.sizes.insert(dim, 1);
  view.strides.insert(dim, dim < rank() ? sizes[dim] * strides[dim] : 1);
  return view;
}

Tensor Tensor::transposed(int first, int second) const {
  Tensor view = *this;
  std::swap(view.sizes[first], view.sizes[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

Tensor Value::tensor() const {
  if (is_none()) return {};
  decline_if(!is_tensor(), "a number stands where this kernel needs a tensor");
  const dh_tensor& tensor = *value_->tensor;
  size_t rank = tensor.rank;
  return {.slot = tensor.slot,
          .storage = tensor.storage,
          .dtype = tensor.dtype,
          .packing = tensor.packing,
          .offset = tensor.offset,
          .storage_bytes = tensor.storage_size * tensor.item_size,
          .sizes = std::span(tensor.sizes, rank),
          .strides = std::span(tensor.strides, rank)};
}

Dims Value::dims() const {
  if (is_number()) return {integer()};
  Dims result;
  for (int index = 0; index < size(); ++index) result.push_back((*this)[index].integer());
  return result;
}

int64_t Value::integer(int64_t otherwise) const {
  if (is_none()) return otherwise;
  decline_if(value_->kind != DH_INTEGER && value_->kind != DH_BOOLEAN,
             "CANN needs an integer here");
  return value_->integer;
}

double Value::real(double otherwise) const {
  if (is_none()) return otherwise;
  return value_->kind == DH_REAL ? value_->real : static_cast<double>(integer());
}

bool Value::equals(double number) const {
  if (value_->kind != DH_COMPLEX) return is_number() && real() == number;
  return value_->complex_parts[0] == number && value_->complex_parts[1] == 0;
}

}  // namespace npu
