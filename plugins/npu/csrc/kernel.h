// The tables that map torch's operators to functions that plan them.
#pragma once

#include "common_operators.h"
#include "plan.h"

namespace npu {

constexpr uint32_t kContiguous = 0;
constexpr uint32_t kStrided = DH_TAKES_STRIDES;
constexpr uint32_t kInPlace = kStrided | DH_TAKES_IN_PLACE;
constexpr uint32_t kPointwise = kStrided | DH_TAKES_BROADCAST;
constexpr uint32_t kPointwiseWithNumbers = kPointwise | DH_TAKES_HOST_SCALARS;
constexpr uint32_t kOwnOutputs = kStrided | DH_MAKES_OUTPUTS;

// Calls the kernel's operator with the call's arguments in schema order, and with its outputs where
// the prototype has outputs. Arguments left over, such as a generator, are dropped.
void in_schema_order(Plan& plan);
// The same for the operators that read -1, not 0, as "no number given".
void in_schema_order_or_negative(Plan& plan);
void call_in_schema_order(Plan& plan, const Operator& op, Arg for_none = {});

struct Kernel {
  // A regular operator: aclnn takes what torch gives, in the same order.
  Kernel(const char* op, const char* arguments, uint32_t flags, const Operator* aclnn)
      : Kernel(op, arguments, flags, in_schema_order, aclnn) {}

  // `body` receives the first of the call's arguments, as the types that it asks for. It finds the
  // two operators in `plan.kernel`, and so can serve a family.
  template <class... Parameters>
  Kernel(const char* op, const char* arguments, uint32_t flags, void (*body)(Plan&, Parameters...),
         const Operator* aclnn = nullptr, const Operator* alternative = nullptr)
      : op(op),
        arguments(arguments),
        flags(flags),
        aclnn(aclnn),
        alternative(alternative),
        body(reinterpret_cast<void (*)()>(body)),
        invoke(unpack<Parameters...>) {}

  const char* op;
  const char* arguments;
  uint32_t flags;
  const Operator* aclnn;
  const Operator* alternative;
  void (*body)();
  void (*invoke)(Plan&);

 private:
  template <class Type>
  static auto read(Value value) {
    if constexpr (std::same_as<std::decay_t<Type>, Tensor>)
      return value.tensor();
    else if constexpr (std::same_as<Type, const Dims&>)
      return value.dims();
    else if constexpr (std::same_as<Type, std::string_view>)
      return value.text();
    else if constexpr (std::same_as<Type, double>)
      return value.real();
    else if constexpr (std::integral<Type>)
      return static_cast<Type>(value.integer());
    else
      return value;
  }

  template <class... Parameters>
  static void unpack(Plan& plan) {
    auto* body = reinterpret_cast<void (*)(Plan&, Parameters...)>(plan.kernel.body);
    [&]<size_t... I>(std::index_sequence<I...>) {
      body(plan, read<Parameters>(plan.argument(I))...);
    }(std::index_sequence_for<Parameters...>());
  }
};

// Constructing one adds its kernels to the plugin's table.
struct Kernels {
  Kernels(std::initializer_list<Kernel> kernels);
};

}  // namespace npu
