// What clients describe an operator's arguments with.
#pragma once

#include <complex>
#include <cstring>
#include <variant>
#include <vector>

#include "nnopbase/types.h"
#include "runtime/handle.h"

namespace emulator {

using Shape = std::vector<int64_t>;

// A tensor, but for its address.
struct Layout {
  Shape shape, strides, storage_shape;
  int64_t offset = 0;
  DataType dtype = kUndefinedType;
  Format format = kND;

  int64_t rank() const { return shape.size(); }
  int64_t numel() const { return product(shape); }
  bool contiguous() const;
  // How many elements from the start of the storage a kernel may touch.
  int64_t extent() const;
};

struct Number {
  DataType dtype;
  alignas(16) char bytes[16];

  template <class T>
  T as() const {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
  }
  std::variant<bool, int64_t, double, std::complex<double>> value() const;
};

struct TensorHandle : Handle<TensorHandle> {
  static constexpr const char* kName = "aclTensor";
  Layout layout;
  void* address;
};

struct ScalarHandle : Handle<ScalarHandle> {
  static constexpr const char* kName = "aclScalar";
  Number number;
};

template <class T>
struct ArrayHandle : Handle<ArrayHandle<T>> {
  static constexpr const char* kName = "array or list";
  std::vector<T> items;
};

using IntArrayHandle = ArrayHandle<int64_t>;
using BoolArrayHandle = ArrayHandle<bool>;
using FloatArrayHandle = ArrayHandle<float>;
using TensorListHandle = ArrayHandle<TensorHandle*>;
using ScalarListHandle = ArrayHandle<ScalarHandle*>;

}  // namespace emulator
