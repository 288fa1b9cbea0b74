// A call's arguments as ATen sees them, while its kernel runs.
#pragma once

#include <ATen/core/TensorBody.h>

#include "nnopbase/operator.h"

namespace emulator {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// A tensor's bytes as they lie in memory.
struct Stored {
  const Layout& layout;
  char* memory;
};

at::ScalarType scalarType(DataType dtype);
// A tensor in a base format, in place.
Tensor alias(Stored stored);

class Frame {
 public:
  Frame(const Call& call, std::span<char* const> memory);

  const Call& call() const { return call_; }

  // Arguments, by their position among the kernel's parameters.
  const Argument& argument(size_t position) const;
  const Tensor& tensor(size_t position) const;
  Tensors list(size_t position) const;
  Stored stored(size_t position) const;
  std::vector<at::Scalar> scalars(size_t position) const;
  at::ScalarType dtype(size_t position) const;

  // Writes results to the outputs, in order. An undefined result leaves its output alone.
  void deliver(std::span<const Tensor> results);

  friend std::vector<Shape> runKernel(const Call& call, std::span<char* const> memory);

 private:
  struct Slot {
    // The client's memory, and what the kernel works on: the same tensor, or a float32 twin.
    Tensor target, working;
    Role role;
  };

  const Call& call_;
  std::span<char* const> memory_;
  std::vector<Slot> slots_;
  std::vector<Shape> sized_;
};

std::vector<Shape> runKernel(const Call& call, std::span<char* const> memory);

}  // namespace emulator
