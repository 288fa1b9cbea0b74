// One call's arguments, where they lie on the dispatcher's stack.
#pragma once

#include "calls/borrowed_stack.h"

namespace devicehub {

using Tensors = c10::SmallVector<at::Tensor, 3>;

// Visits the defined tensors in a value, which may be a list.
template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
    }
  }
}

// By its items, since TorchScript makes such lists with element types of its own.
inline bool is_tensor_list(const c10::IValue& value) {
  return value.isList() && std::ranges::any_of(value.toListRef(), &c10::IValue::isTensor);
}

template <class Convert>
c10::IValue map_tensors(const c10::IValue& value, Convert&& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!is_tensor_list(value)) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, convert));
  return list;
}

struct Call {
  Call(Operator& op, Stack& stack, BorrowedStack* borrowed = nullptr, bool only_shapes = false);

  // Comes before any way of running the call but a plugin's kernel.
  void own_arguments() const {
    if (borrowed) borrowed->take_references();
  }

  c10::ArrayRef<c10::IValue> arguments() const {
    return torch::jit::last(stack, op.argument_count);
  }
  c10::ArrayRef<c10::IValue> inputs() const { return arguments().slice(0, op.input_count); }
  c10::IValue& argument(size_t index) const {
    return stack[stack.size() - op.argument_count + index];
  }

  // Positions in `tensors` of those that receive the results.
  c10::SmallVector<int, 4> destinations() const;

  // Raises unless all tensors are on one card, but for what torch lets stay on the CPU.
  void check_devices() const;

  std::optional<at::Generator> generator() const;

  // As in "aten::mm(float32[2, 3], float32[3, 4])".
  std::string describe() const;

  // Resizes the `out=` tensors as torch does, warning included.
  void resize_destinations(const Specs& results) const;

  // Replaces the arguments with the returns: destinations as themselves, tensors from `results`,
  // and numbers from their own places in `numbers`, or from its only one. The caller of a
  // borrowed stack has the destinations already, and does not get them.
  void finish(Tensors& results, c10::ArrayRef<c10::IValue> numbers = {});

  // As `finish`, but first copies the results into the destinations, if the operator has any.
  void deliver(Tensors& results, c10::ArrayRef<c10::IValue> numbers = {});

  struct Item {
    const at::Tensor* tensor;
    size_t argument;
  };

  Operator& op;
  Stack& stack;
  BorrowedStack* const borrowed;  // which then has that stack
  c10::SmallVector<Item, 8> tensors;
  // For each tensor, the position of the first on its storage. Empty with `only_shapes`.
  c10::SmallVector<int, 8> storages;
  int card = -1;
};

// The card of the first tensor on one, or else of a device argument; -1 if there is neither.
int card_of(c10::ArrayRef<c10::IValue> arguments);

// The tensors in a kernel's returns, in order, undefined ones included.
Tensors tensors_in(c10::ArrayRef<c10::IValue> returns);

}  // namespace devicehub
