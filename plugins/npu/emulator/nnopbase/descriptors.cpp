#include "nnopbase/descriptors.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "runtime/api.h"

namespace emulator {
namespace {

double fromFloat16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                           : exponent == 0 ? std::ldexp(fraction, -24)
                                           : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

// Quicker than assign() for the few items that a shape has.
template <class T>
void fill(std::vector<T>& to, const T* items, uint64_t count) {
  require(items || count == 0, kNullPointer, "an array is null");
  to.clear();
  for (uint64_t i = 0; i < count; ++i) to.push_back(items[i]);
}

template <class T>
ArrayHandle<T>* createArray(const char* call, const T* items, uint64_t count) {
  return apiHandle(call, [&] {
    auto* array = ArrayHandle<T>::create();
    fill(array->items, items, count);
    return array;
  });
}

template <class T>
Status destroy(const char* call, const T* handle) {
  return api(call, [&] {
    if (handle) T::get(handle).destroy();
  });
}

// A list owns its members.
template <class T>
Status destroyList(const char* call, const ArrayHandle<T*>* handle) {
  return api(call, [&] {
    if (!handle) return;
    auto& list = ArrayHandle<T*>::get(handle);
    for (T* member : list.items) {
      if (member) T::get(member).destroy();
    }
    list.destroy();
  });
}

// The client frees the copy with delete[].
Status readShape(const char* call, const TensorHandle* tensor, Shape Layout::* which,
                 int64_t** sizes, uint64_t* rank) {
  return api(call, [&] {
    const Shape& shape = TensorHandle::get(tensor).layout.*which;
    pointee(rank) = shape.size();
    std::ranges::copy(shape, pointee(sizes) = new int64_t[shape.size()]);
  });
}

}  // namespace

bool Layout::contiguous() const {
  int64_t expected = 1;
  for (int64_t axis = rank() - 1; axis >= 0; expected *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != expected) return numel() == 0;
  }
  return true;
}

int64_t Layout::extent() const {
  if (numel() == 0) return 0;
  if (isPrivate(format)) return product(storage_shape);
  int64_t last = offset;
  for (int64_t axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

std::variant<bool, int64_t, double, std::complex<double>> Number::value() const {
  switch (dtype) {
    case kBool:
      return as<uint8_t>() != 0;
    case kInt8:
      return int64_t{as<int8_t>()};
    case kInt16:
      return int64_t{as<int16_t>()};
    case kInt32:
      return int64_t{as<int32_t>()};
    case kUInt8:
      return int64_t{as<uint8_t>()};
    case kUInt16:
      return int64_t{as<uint16_t>()};
    case kUInt32:
      return int64_t{as<uint32_t>()};
    case kFloat16:
      return fromFloat16(as<uint16_t>());
    case kBFloat16:
      return double{std::bit_cast<float>(uint32_t{as<uint16_t>()} << 16)};
    case kFloat:
      return double{as<float>()};
    case kDouble:
      return as<double>();
    case kComplex32:
      return std::complex(fromFloat16(as<uint32_t>()), fromFloat16(as<uint32_t>() >> 16));
    case kComplex64:
      return std::complex<double>(as<std::complex<float>>());
    case kComplex128:
      return as<std::complex<double>>();
    default:
      return as<int64_t>();
  }
}

ACL_API int aclnnInit(const char* /*config*/) {
  return api(__func__, [] {});
}
ACL_API int aclnnFinalize() {
  return api(__func__, [] {});
}

ACL_API TensorHandle* aclCreateTensor(const int64_t* shape, uint64_t rank, DataType dtype,
                                      const int64_t* strides, int64_t offset, Format format,
                                      const int64_t* storage_shape, uint64_t storage_rank,
                                      void* address) {
  return apiHandle(__func__, [&] {
    require(itemSize(dtype), kRefused, "data type ", dtype, " is not emulated");
    require(nameOf(format), kRefused, "format ", format, " is not emulated");
    TensorHandle* tensor = TensorHandle::create();
    Layout& layout = tensor->layout;
    fill(layout.shape, shape, rank);
    fill(layout.storage_shape, storage_shape, storage_rank);
    if (strides) {
      fill(layout.strides, strides, rank);
    } else {
      layout.strides.assign(rank, 1);
      for (uint64_t i = rank; i > 1; --i)
        layout.strides[i - 2] = layout.strides[i - 1] * shape[i - 1];
    }
    // torch_npu goes on counting a block's row in bytes when it views packed int8 as int32.
    if (format == kFractalNZ && dtype == kInt32 && storage_rank &&
        layout.storage_shape.back() == 32)
      layout.storage_shape.back() = 8;
    layout.offset = offset;
    layout.dtype = dtype;
    layout.format = format;
    tensor->address = address;
    return tensor;
  });
}

ACL_API ScalarHandle* aclCreateScalar(void* value, DataType dtype) {
  return apiHandle(__func__, [&] {
    require(value, kNullPointer, "the value is null");
    require(itemSize(dtype), kRefused, "data type ", dtype, " is not emulated");
    ScalarHandle* scalar = ScalarHandle::create();
    scalar->number.dtype = dtype;
    std::memcpy(scalar->number.bytes, value, itemSize(dtype));
    return scalar;
  });
}

ACL_API IntArrayHandle* aclCreateIntArray(const int64_t* items, uint64_t count) {
  return createArray(__func__, items, count);
}

ACL_API BoolArrayHandle* aclCreateBoolArray(const bool* items, uint64_t count) {
  return createArray(__func__, items, count);
}

ACL_API FloatArrayHandle* aclCreateFloatArray(const float* items, uint64_t count) {
  return createArray(__func__, items, count);
}

ACL_API TensorListHandle* aclCreateTensorList(TensorHandle* const* items, uint64_t count) {
  return createArray(__func__, items, count);
}

ACL_API ScalarListHandle* aclCreateScalarList(ScalarHandle* const* items, uint64_t count) {
  return createArray(__func__, items, count);
}

ACL_API int aclDestroyTensor(const TensorHandle* tensor) { return destroy(__func__, tensor); }
ACL_API int aclDestroyScalar(const ScalarHandle* scalar) { return destroy(__func__, scalar); }
ACL_API int aclDestroyIntArray(const IntArrayHandle* array) { return destroy(__func__, array); }
ACL_API int aclDestroyBoolArray(const BoolArrayHandle* array) { return destroy(__func__, array); }
ACL_API int aclDestroyFloatArray(const FloatArrayHandle* array) { return destroy(__func__, array); }
ACL_API int aclDestroyTensorList(const TensorListHandle* list) {
  return destroyList(__func__, list);
}
ACL_API int aclDestroyScalarList(const ScalarListHandle* list) {
  return destroyList(__func__, list);
}

ACL_API int aclGetViewShape(const TensorHandle* tensor, int64_t** sizes, uint64_t* rank) {
  return readShape(__func__, tensor, &Layout::shape, sizes, rank);
}

ACL_API int aclGetStorageShape(const TensorHandle* tensor, int64_t** sizes, uint64_t* rank) {
  return readShape(__func__, tensor, &Layout::storage_shape, sizes, rank);
}

}  // namespace emulator
