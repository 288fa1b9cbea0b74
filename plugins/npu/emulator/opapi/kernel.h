// How an operator is written down: its name, an A2's limits, and a function of ATen values. The
// function's parameter types give the C prototype. It writes to its outputs, or returns them.
#pragma once

#include <ATen/TensorOperators.h>

#include <tuple>

#include "nnopbase/agreement.h"
#include "opapi/frame.h"
#include "opapi/legacy_operators.h"
#include "runtime/api.h"

namespace emulator {

template <class Value, Role role, bool optional = false>
struct Marked : Value {};

using In = const Tensor&;
using Opt = const std::optional<Tensor>&;
using Out = Marked<Tensor, Role::kWritten>;
using OptOut = Marked<Tensor, Role::kWritten, true>;
using InOut = Marked<Tensor, Role::kUpdated>;
using OptInOut = Marked<Tensor, Role::kUpdated, true>;
using Sized = Marked<Tensor, Role::kSized>;
using RawIn = Marked<Stored, Role::kRead>;
using RawOut = Marked<Stored, Role::kWritten>;
using List = const Tensors&;
using OptList = Marked<Tensors, Role::kRead, true>;
using OutList = Marked<Tensors, Role::kWritten>;
using OptOutList = Marked<Tensors, Role::kWritten, true>;
using InOutList = Marked<Tensors, Role::kUpdated>;
using OptInOutList = Marked<Tensors, Role::kUpdated, true>;
using Scalar = const at::Scalar&;
using OptScalar = const std::optional<at::Scalar>&;
using Scalars = const std::vector<at::Scalar>&;
using Ints = at::IntArrayRef;
using OptInts = Marked<std::vector<int64_t>, Role::kRead, true>;
template <size_t count>
using Flags = std::array<bool, count>;
// Flags that may be null, and that no kernel reads.
struct OptFlags {};
using Text = std::string_view;
using Dtype = at::ScalarType;
// cubeMathType, which chooses a rounding that is not emulated.
using Cube = int8_t;

// For each parameter type: what it is to CANN, its C type, and how a frame gives its value.
template <class T>
struct Passing;

template <Kind kind, Role role = Role::kRead, bool optional = false, bool raw = false>
struct ByPointer {
  static constexpr Parameter kParameter{kind, role, optional, raw};
  using C = const void*;
  static Word word(C pointer) { return {.pointer = pointer}; }
};

template <class T, Kind kind>
struct ByValue {
  static constexpr Parameter kParameter{kind};
  static constexpr bool kReal = std::is_floating_point_v<T>;
  using C = T;
  static Word word(T value) {
    return kReal ? Word{.real = double(value)} : Word{.integer = int64_t(value)};
  }
  static T read(Frame& frame, size_t i) {
    return kReal ? T(frame.argument(i).word.real) : T(frame.argument(i).word.integer);
  }
};

template <>
struct Passing<int64_t> : ByValue<int64_t, Kind::kInt64> {};
template <>
struct Passing<uint64_t> : ByValue<uint64_t, Kind::kUInt64> {};
template <>
struct Passing<int32_t> : ByValue<int32_t, Kind::kInt32> {};
template <>
struct Passing<int8_t> : ByValue<int8_t, Kind::kInt8> {};
template <>
struct Passing<bool> : ByValue<bool, Kind::kBool> {};
template <>
struct Passing<float> : ByValue<float, Kind::kFloat> {};
template <>
struct Passing<double> : ByValue<double, Kind::kDouble> {};
template <>
struct Passing<Dtype> : ByValue<int32_t, Kind::kDataType> {
  static Dtype read(Frame& frame, size_t i) { return frame.dtype(i); }
};
template <>
struct Passing<In> : ByPointer<Kind::kTensor> {
  static In read(Frame& frame, size_t i) { return frame.tensor(i); }
};
template <>
struct Passing<Opt> : ByPointer<Kind::kTensor, Role::kRead, true> {
  static std::optional<Tensor> read(Frame& frame, size_t i) {
    return frame.argument(i).present ? std::optional(frame.tensor(i)) : std::nullopt;
  }
};
template <Role role, bool optional>
struct Passing<Marked<Tensor, role, optional>> : ByPointer<Kind::kTensor, role, optional> {
  static Marked<Tensor, role, optional> read(Frame& frame, size_t i) { return {frame.tensor(i)}; }
};
template <Role role>
struct Passing<Marked<Stored, role>> : ByPointer<Kind::kTensor, role, false, true> {
  static Marked<Stored, role> read(Frame& frame, size_t i) { return {frame.stored(i)}; }
};
template <>
struct Passing<List> : ByPointer<Kind::kTensorList> {
  static Tensors read(Frame& frame, size_t i) { return frame.list(i); }
};
template <Role role, bool optional>
struct Passing<Marked<Tensors, role, optional>> : ByPointer<Kind::kTensorList, role, optional> {
  static Marked<Tensors, role, optional> read(Frame& frame, size_t i) { return {frame.list(i)}; }
};
template <>
struct Passing<Scalar> : ByPointer<Kind::kScalar> {
  static at::Scalar read(Frame& frame, size_t i) { return frame.scalars(i)[0]; }
};
template <>
struct Passing<OptScalar> : ByPointer<Kind::kScalar, Role::kRead, true> {
  static std::optional<at::Scalar> read(Frame& frame, size_t i) {
    return frame.argument(i).present ? std::optional(frame.scalars(i)[0]) : std::nullopt;
  }
};
template <>
struct Passing<Scalars> : ByPointer<Kind::kScalarList> {
  static std::vector<at::Scalar> read(Frame& frame, size_t i) { return frame.scalars(i); }
};
template <>
struct Passing<Ints> : ByPointer<Kind::kIntArray> {
  static Ints read(Frame& frame, size_t i) { return frame.argument(i).integers; }
};
template <>
struct Passing<OptInts> : ByPointer<Kind::kIntArray, Role::kRead, true> {
  static OptInts read(Frame& frame, size_t i) { return {Ints(frame.argument(i).integers).vec()}; }
};
template <size_t count>
struct Passing<Flags<count>> : ByPointer<Kind::kBoolArray> {
  static Flags<count> read(Frame& frame, size_t i) {
    const auto& given = frame.argument(i).integers;
    require(given.size() == count, kRefused, "expected ", count, " flags");
    Flags<count> flags;
    std::copy_n(given.begin(), count, flags.begin());
    return flags;
  }
};
template <>
struct Passing<OptFlags> : ByPointer<Kind::kBoolArray, Role::kRead, true> {
  static OptFlags read(Frame&, size_t) { return {}; }
};
template <>
struct Passing<Text> : ByPointer<Kind::kString, Role::kRead, true> {
  static Text read(Frame& frame, size_t i) { return frame.argument(i).string; }
};

inline void deliver(Frame& frame, const Tensor& result) { frame.deliver({&result, 1}); }
inline void deliver(Frame& frame, const Tensors& results) { frame.deliver(results); }
template <class... Results>
void deliver(Frame& frame, const std::tuple<Results...>& results) {
  std::apply(
      [&](const auto&... each) { frame.deliver(std::array<Tensor, sizeof...(each)>{each...}); },
      results);
}

template <class... Ts>
struct Prototype {
  static constexpr Parameter kParameters[] = {Passing<Ts>::kParameter...};

  template <const Operator& op>
  static int phaseOne(typename Passing<Ts>::C... arguments, uint64_t* workspace,
                      Executor** executor) {
    const Word words[] = {Passing<Ts>::word(arguments)...};
    return plan(op, words, workspace, executor);
  }
};

template <const Operator& op>
int phaseTwo(void* workspace, uint64_t bytes, Executor* executor, Stream* stream) {
  return launch(op, workspace, bytes, executor, stream);
}

// The prototype of an in-place twin: it updates the first tensor, and has no output.
template <class Kept, class... Rest>
struct WithoutOutput;
template <class... Kept, class... Rest>
struct WithoutOutput<Prototype<Kept...>, Out, Rest...> : Prototype<Kept..., Rest...> {
  static constexpr int kOutputPosition = sizeof...(Kept);
};
template <class... Kept, class Next, class... Rest>
struct WithoutOutput<Prototype<Kept...>, Next, Rest...>
    : WithoutOutput<Prototype<Kept..., Next>, Rest...> {};

template <class Kernel>
struct Signature;

template <class Result, class First, class... Rest>
struct Signature<Result (*const)(First, Rest...)> : Prototype<First, Rest...> {
  using InPlace = WithoutOutput<Prototype<InOut>, Rest...>;

  static void invoke(const void* kernel, Frame& frame) {
    call(*static_cast<Result (*const*)(First, Rest...)>(kernel), frame,
         std::index_sequence_for<Rest...>());
  }

  template <size_t... i>
  static void call(Result (*kernel)(First, Rest...), Frame& frame, std::index_sequence<i...>) {
    if constexpr (std::is_void_v<Result>) {
      kernel(Passing<First>::read(frame, 0), Passing<Rest>::read(frame, i + 1)...);
    } else {
      deliver(frame, kernel(Passing<First>::read(frame, 0), Passing<Rest>::read(frame, i + 1)...));
    }
  }
};

constexpr Limits inPlaceLimits(Limits limits) {
  for (size_t i = 0; i < limits.in_place_dtypes.size(); ++i) {
    if (limits.in_place_dtypes[i]) limits.dtypes[i] = limits.in_place_dtypes[i];
  }
  return limits;
}

// What dlsym answers: nothing, if the release that the emulator poses as lacks the operator.
using Entry = void (*)();
Entry symbol(const Operator& op, Entry function);

// Limits by family.
constexpr Limits pointwise(std::initializer_list<Dtypes> sets) {
  return takes(sets).exact().check(broadcasts);
}
constexpr Limits elementwise(std::initializer_list<Dtypes> sets) {
  return takes(sets).check(broadcasts);
}
constexpr Limits alike(Dtypes taken) {
  return takes({taken}).check(sameShape).check(agree::allInDtype);
}
constexpr Limits moves(std::initializer_list<Dtypes> sets) { return takes(sets).exact(); }
constexpr Limits reduction(std::initializer_list<Dtypes> sets) {
  return takes(sets).check(reduces);
}

// A scalar that takes part in type promotion as a Python number does.
Tensor wrap(Scalar scalar);
// Copies into an output, or a part of one, that must have the very same shape.
void assign(In to, In value);

}  // namespace emulator

// Both entry points are indirect functions, which the dynamic linker resolves when they are looked
// up. That gives a template's instance a C name, and lets an operator be absent.
#define ACLNN_SYMBOL(symbol_name, op, function)                                    \
  extern "C" Entry resolve_##symbol_name() { return symbol(op, Entry(function)); } \
  ACL_API void symbol_name() __attribute__((ifunc("resolve_" #symbol_name)))

#define ACL_OPERATOR(name, c_name, Proto, limits, kernel, output_position)               \
  constexpr Limits k##name##Limits = limits;                                             \
  constexpr Operator k##name {                                                           \
    #c_name, #c_name "GetWorkspaceSize", Proto::kParameters, k##name##Limits, runKernel, \
        Signature<decltype(kernel)>::invoke, &kernel, output_position                    \
  }

#define ACL_EXPORT(name, c_name, Proto, limits, kernel, output_position)     \
  ACL_OPERATOR(name, c_name, Proto, limits, kernel, output_position);        \
  [[maybe_unused]] const bool k##name##Enrolled = enrol(k##name);            \
  ACLNN_SYMBOL(c_name##GetWorkspaceSize, k##name, Proto::phaseOne<k##name>); \
  ACLNN_SYMBOL(c_name, k##name, phaseTwo<k##name>)

// A few operators have another prefix than aclnn.
#define ACL_PREFIXED(prefix, name, limits, ...)  \
  constexpr auto k##name##Kernel = +__VA_ARGS__; \
  ACL_EXPORT(name, prefix##name, Signature<decltype(k##name##Kernel)>, limits, k##name##Kernel, -1)

#define ACLNN(name, limits, ...) ACL_PREFIXED(aclnn, name, limits, __VA_ARGS__)

// Also defines aclnnInplace<name>.
#define ACLNN_TWINS(name, limits, ...)                                                         \
  ACLNN(name, limits, __VA_ARGS__);                                                            \
  using name##InPlace = Signature<decltype(k##name##Kernel)>::InPlace;                         \
  ACL_EXPORT(Inplace##name, aclnnInplace##name, name##InPlace, inPlaceLimits(k##name##Limits), \
             k##name##Kernel, name##InPlace::kOutputPosition)

#define LEGACY(name, attributes, limits, ...)                                          \
  constexpr auto kLegacy##name##Kernel = +__VA_ARGS__;                                 \
  ACL_OPERATOR(Legacy##name, name, Signature<decltype(kLegacy##name##Kernel)>, limits, \
               kLegacy##name##Kernel, -1);                                             \
  [[maybe_unused]] const bool kLegacy##name##Enrolled = enrol({kLegacy##name, attributes})
