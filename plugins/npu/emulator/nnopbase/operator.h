// An aclnn operator as data, and one call of it.
#pragma once

#include <optional>

#include "nnopbase/descriptors.h"
#include "nnopbase/limits.h"

namespace emulator {

enum class Kind : uint8_t {
  kTensor,
  kTensorList,
  kScalar,
  kScalarList,
  kIntArray,
  kBoolArray,
  kString,
  kInt64,
  kUInt64,
  kInt32,
  kInt8,
  kBool,
  kDataType,
  kFloat,
  kDouble,
};

enum class Role : uint8_t {
  kRead,
  kWritten,
  kUpdated,
  // Written, with a shape that depends on the data. The client reads it back from the descriptor.
  kSized,
};

struct Parameter {
  Kind kind;
  Role role = Role::kRead;
  bool optional = false;
  // The kernel takes the bytes as they lie, in whatever format.
  bool raw = false;

  constexpr bool holdsTensors() const { return kind == Kind::kTensor || kind == Kind::kTensorList; }
};

// An argument as the client passed it.
union Word {
  const void* pointer;
  int64_t integer;
  double real;
};

template <class T>
T& handle(Word word) {
  return T::get(static_cast<const T*>(word.pointer));
}

// An argument once it has been copied out of its descriptors.
struct Argument {
  bool present = true;
  // Indices into Call::tensors, with kAbsent for a null member of a list.
  std::vector<int> tensors;
  std::vector<Number> numbers;
  std::vector<int64_t> integers;
  std::string string;
  Word word{};
  static constexpr int kAbsent = -1;
};

struct Operator;

struct Call {
  const Operator* op;
  std::vector<Argument> arguments;
  std::vector<Layout> tensors;
  uint64_t workspace = 0;

  const Layout& tensor(size_t argument) const { return tensors[arguments[argument].tensors[0]]; }
};

// Computes a call on memory that the host can reach. Returns the shapes of its kSized outputs.
using Runner = std::vector<Shape> (*)(const Call&, std::span<char* const> memory);
class Frame;

struct Operator {
  const char* name;
  const char* phase_one_name;
  std::span<const Parameter> parameters;
  const Limits& limits;
  Runner runner;
  // Calls the kernel, whose type it alone knows, with a frame's arguments.
  void (*invoke)(const void* kernel, Frame&);
  const void* kernel;
  // For the in-place twin of an operator: where the kernel expects the output that it lacks.
  int output_position = -1;
};

struct Executor;
struct Stream;

int plan(const Operator& op, const Word* words, uint64_t* workspace, Executor** executor) noexcept;
int launch(const Operator& op, void* workspace, uint64_t bytes, Executor* executor,
           Stream* stream) noexcept;

// Makes the operator known to devicehubEmulatorOperators.
bool enrol(const Operator& op);

}  // namespace emulator
