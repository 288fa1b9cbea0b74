// Rules that some of a call's tensors agree. Each takes the numbers of the arguments, and passes
// over those that are absent.
#pragma once

#include "nnopbase/rules.h"

namespace emulator::agree {

// As everywhere, a tensor of shape [0] stands for an absent one.
inline bool given(const Call& call, size_t argument) {
  return call.arguments[argument].present && call.tensor(argument).shape != Shape{0};
}

template <auto property>
void in(const char* name, const Call& call, std::initializer_list<size_t> arguments) {
  std::optional<size_t> model;
  for (const size_t argument : arguments) {
    if (!given(call, argument)) continue;
    if (!model) model = argument;
    require(call.tensor(argument).*property == call.tensor(*model).*property, kRefused,
            "arguments ", *model, " and ", argument, " differ in ", name);
  }
}

template <size_t... arguments>
void inDtype(const Call& call) {
  in<&Layout::dtype>("dtype", call, {arguments...});
}

template <size_t... arguments>
void inShape(const Call& call) {
  in<&Layout::shape>("shape", call, {arguments...});
}

template <size_t... arguments>
void inFormat(const Call& call) {
  in<&Layout::format>("format", call, {arguments...});
}

inline void withDtype(const Layout& tensor, DataType dtype) {
  require(tensor.dtype == dtype, kRefused, "the dtypes differ: a tensor is ", nameOf(tensor.dtype),
          " where ", nameOf(dtype), " is due");
}

// The first `count` tensors of the call, or all of them.
template <size_t count = SIZE_MAX>
void leadingInDtype(const Call& call) {
  for (size_t i = 1; i < std::min(count, call.tensors.size()); ++i)
    withDtype(call.tensors[i], call.tensors[0].dtype);
}
constexpr Rule allInDtype = leadingInDtype<>;

inline void endsInFormat(const Call& call) {
  const Format first = call.tensors.front().format, last = call.tensors.back().format;
  require(first == last, kRefused, "formats ", nameOf(first), " and ", nameOf(last), " differ");
}

inline void withShape(const Call& call, std::initializer_list<size_t> arguments,
                      const Shape& shape) {
  for (const size_t argument : arguments) {
    if (!given(call, argument)) continue;
    require(call.tensor(argument).shape == shape, kRefused, "argument ", argument,
            " must have shape ", shape);
  }
}

}  // namespace emulator::agree
