// What a kernel writes to: it turns one torch call into aclnn calls, without launching any.
#pragma once

#include <concepts>

#include "common_operators.h"
#include "errors.h"
#include "program.h"

namespace npu {

// An argument of an aclnn call. It borrows what it is made from.
class Arg {
 public:
  Arg() { value_.kind = DH_NONE; }
  Arg(Value value) : value_(value.raw()) {}
  Arg(const Tensor& tensor) : source_(kTensors), count_(1), tensors_(&tensor) {}
  Arg(std::span<const Tensor> tensors)
      : source_(kTensors), count_(tensors.size()), tensors_(tensors.data()) {}
  Arg(const std::vector<Tensor>& tensors) : Arg(std::span(tensors)) {}
  Arg(const Dims& dims) : source_(kIntegers), count_(dims.size()), integers_(dims.begin()) {}
  Arg(std::span<const dh_value> items)
      : value_{.kind = DH_LIST, .length = int32_t(items.size()), .items = items.data()} {}
  Arg(bool flag) : value_{.kind = DH_BOOLEAN, .integer = flag} {}
  Arg(std::integral auto number) : value_{.kind = DH_INTEGER, .integer = int64_t(number)} {}
  Arg(acl::DataType dtype) : Arg(int32_t(dtype)) {}
  Arg(double number) : value_{.kind = DH_REAL, .real = number} {}
  Arg(const char* text) : value_{.kind = DH_STRING, .string = text} {}

 private:
  friend class Plan;
  enum Source : uint8_t { kValue, kTensors, kIntegers };

  bool is_number() const { return source_ == kValue && Value(value_).is_number(); }
  bool is_absent() const {
    return source_ == kValue ? value_.kind == DH_NONE
                             : source_ == kTensors && count_ == 1 && !*tensors_;
  }
  Tensor tensor() const { return source_ == kTensors ? *tensors_ : Value(value_).tensor(); }
  // Of the tensor, or of a list's first; DH_DTYPE_LIMIT if there is none.
  dh_dtype dtype() const;
  int rank() const;  // of a single tensor, or else 0

  Source source_ = kValue;
  uint32_t count_ = 0;
  union {
    dh_value value_;
    const Tensor* tensors_;
    const int64_t* integers_;
  };
};

struct Kernel;

class Plan {
 public:
  Plan(const Kernel& kernel, const dh_call& call, Program& program)
      : kernel(kernel), call_(call), program_(program) {}

  const Kernel& kernel;

  Value argument(int index) const { return call_.arguments[index]; }
  int argument_count() const { return call_.argument_count; }
  Value output(int index) const { return call_.outputs[index]; }
  Tensor out(int index = 0) const { return output(index).tensor(); }

  // Declines a dtype or rank past the operator's limits, unless a wider dtype gives the same
  // result. A number where the operator wants data becomes a tensor of no dimensions.
  template <size_t N>
  void call(Aclnn<N> op, const Arg (&arguments)[N]) {
    call(*op.op, arguments);
  }
  void call(const Operator& op, std::span<const Arg> arguments);
  // For an operator from the kernel's table entry.
  void call_listed(const Operator* op, std::initializer_list<Arg> arguments) {
    call(*op, arguments);
  }

  // Contiguous, and valid for one run.
  Tensor scratch(dh_dtype dtype, const Dims& sizes);
  Tensor scratch_like(const Tensor& tensor) { return scratch(tensor.dtype, tensor.sizes); }
  Tensor full(dh_dtype dtype, const Dims& sizes, Arg number);
  void fill(const Tensor& tensor, Arg number);
  void copy(const Tensor& to, const Tensor& from);
  // Multiplies by a number, or applies another operator that takes one as aclnnMuls does.
  void scale(const Tensor& to, const Tensor& from, Arg number, const Operator* op = Muls);
  // These give the tensor itself where it suits, and pass an absent one through.
  Tensor as(dh_dtype dtype, const Tensor& tensor);
  Tensor contiguous(const Tensor& tensor);
  // What to give an operator that writes `out` only in `dtype`. Follow with copy(out, staged).
  Tensor staged(dh_dtype dtype, const Tensor& out);

  // The same for an operator that gives int32 indices into `extent` elements.
  Tensor staged_indices(const Tensor& out, int64_t extent);

  // In a graph a random operator reads its seed and offset from these two, and its Offset parameter
  // is added to the second.
  bool is_captured() const { return call_.captured; }
  std::pair<Tensor, Tensor> generator_in_graph();

  // For DH_MAKES_OUTPUTS: the next output.
  Tensor make_output(dh_dtype dtype, const Dims& sizes);
  // Waits for the latest call, and gives `output` the shape that CANN found for `written`.
  void shrink(const Tensor& output, const Tensor& written);
  // Waits, and returns the one element of a bool scratch tensor.
  void return_flag(const Tensor& flag);

 private:
  static bool needs_dense_stand_in(const Operator& op, Parameter parameter, const Arg& argument);
  Tensor allocate(const Program::Allocation& allocation);
  void call_converting(const Operator& op, std::span<const Arg> arguments, dh_dtype dtype);
  void record(const Operator& op, std::span<const Arg> arguments);
  void record_tensor(const Operator& op, const Tensor& tensor, uint32_t flat_index);
  Program::Extent record_tensors(const Operator& op, Parameter parameter, const Arg& argument,
                                 uint32_t& flat_index);
  Program::Extent record_numbers(Parameter parameter, const Arg& argument);
  Program::Extent record_integers(const Arg& argument);

  const dh_call& call_;
  Program& program_;
  int32_t made_outputs_ = 0;
};

}  // namespace npu
