// An aclnn operator as data, and one call of it.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>

#include "nnopbase/descriptors.h"
#include "runtime/settings.h"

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

// Throws if phase one refuses the call.
using Rule = void (*)(const Call&);

// What an A2 accepts. Positions count only the parameters that hold tensors.
struct Limits {
  static constexpr size_t kMostTensors = 32;
  std::array<Dtypes, kMostTensors> dtypes{};
  // What the in-place twin takes first and second, where that is not the same.
  std::array<Dtypes, 2> in_place_dtypes{};
  int least_rank = 0, most_rank = 8;
  uint32_t dense_positions = 0, private_positions = 0;
  Release first_release = kCann85;
  Rule rule = nullptr;
  bool widens = true;

  // The ranks of the first tensor. The others stop at 8.
  constexpr Limits rank(int least, int most) const {
    return with([=](Limits& l) { l.least_rank = least, l.most_rank = most; });
  }
  // These must be contiguous.
  constexpr Limits dense(std::initializer_list<int> positions) const {
    return with([=](Limits& l) { l.dense_positions = mask(positions); });
  }
  // These may be in a private format.
  constexpr Limits packed(std::initializer_list<int> positions) const {
    return with([=](Limits& l) { l.private_positions = mask(positions); });
  }
  constexpr Limits inPlace(Dtypes updated, Dtypes second = 0) const {
    return with([=](Limits& l) { l.in_place_dtypes = {updated, second}; });
  }
  constexpr Limits since(Release release) const {
    return with([=](Limits& l) { l.first_release = release; });
  }
  constexpr Limits check(Rule check) const {
    return with([=](Limits& l) { l.rule = check; });
  }
  // The kernel sees 16-bit floats as they are. Otherwise it sees float32, as the card's units do.
  constexpr Limits exact() const {
    return with([](Limits& l) { l.widens = false; });
  }

 private:
  template <class Change>
  constexpr Limits with(Change change) const {
    Limits changed = *this;
    change(changed);
    return changed;
  }
  static constexpr uint32_t mask(std::initializer_list<int> positions) {
    uint32_t bits = 0;
    for (const int position : positions) bits |= 1u << position;
    return bits;
  }
};

// The element types of each tensor parameter. The last set also serves all that follow it.
constexpr Limits takes(std::initializer_list<Dtypes> sets) {
  Limits limits;
  for (size_t i = 0; i < Limits::kMostTensors; ++i) {
    limits.dtypes[i] = sets.begin()[i < sets.size() ? i : sets.size() - 1];
  }
  return limits;
}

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
