// A call's arguments on a stack that holds no references to their tensors.
//
// A tensor that only Python holds takes the GIL when it gains a second reference, and again when it
// loses that. For a small operator this costs as much as all the rest of the core's work.
#pragma once

#include "calls/operator.h"

namespace devicehub {

class BorrowedStack {
 public:
  // The caller keeps the tensors alive.
  template <class... Arguments>
  [[gnu::always_inline]] explicit BorrowedStack(const Arguments&... arguments) {
    stack.reserve(sizeof...(arguments));
    try {
      (push(arguments), ...);
    } catch (...) {
      give_back();
      throw;
    }
  }
  BorrowedStack(const BorrowedStack&) = delete;
  ~BorrowedStack() { give_back(); }

  // One of these two must come before anything moves, drops or keeps an argument.

  // Makes it an ordinary stack.
  void take_references() {
    settle([](c10::IValue& value) { at::Tensor(value.toTensor()).unsafeReleaseTensorImpl(); });
  }
  // Leaves an undefined tensor in each one's place.
  void give_back() {
    settle([](c10::IValue& value) { value.toTensor().unsafeReleaseTensorImpl(); });
  }

  Stack stack;

 private:
  static at::Tensor borrowed(const at::Tensor& tensor) {
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    return at::Tensor(Pointer::reclaim(tensor.unsafeGetTensorImpl()));
  }

  template <class Argument>
  void push(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, at::Tensor>) {
      stack.emplace_back(borrowed(argument));
    } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
      argument ? push(*argument) : push(std::nullopt);
    } else if constexpr (std::is_same_v<Argument, at::TensorList> ||
                         std::is_same_v<Argument, at::ITensorListRef>) {
      c10::List<at::Tensor> list;
      list.reserve(argument.size());
      for (const at::Tensor& tensor : argument) list.push_back(borrowed(tensor));
      stack.emplace_back(std::move(list));
    } else {
      stack.emplace_back(argument);
    }
  }

  template <class Settle>
  void settle(Settle each) {
    if (!std::exchange(is_borrowed_, false)) return;
    for (c10::IValue& value : stack) {
      if (value.isTensor()) {
        each(value);
      } else if (value.isList()) {
        for (const c10::IValue& item : value.toListRef()) {
          if (!item.isTensor()) break;
          each(const_cast<c10::IValue&>(item));
        }
      }
    }
  }

  bool is_borrowed_ = true;
};

}  // namespace devicehub
