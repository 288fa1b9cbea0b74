// Autocast with CUDA's cast rules.
#include <ATen/autocast_mode.h>

#include "calls/call.h"
#include "runtime/backend.h"
#include "torch_glue/install.h"

// torch keeps the rules as lists of (operator, overload) for a macro to visit.
#define DEVICEHUB_NAME(op, ...) "aten::" #op __VA_OPT__("." #__VA_ARGS__),

namespace devicehub {
namespace {

constexpr auto kKey = c10::DispatchKey::AutocastPrivateUse1;

enum class Cast { kLowerPrecision, kFloat, kFloatResult, kWidest };

c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& handle, Stack& stack) {
  return torch::jit::last(stack, handle.schema().arguments().size());
}

void cast_arguments(const c10::OperatorHandle& handle, Stack& stack, at::ScalarType dtype) {
  for (auto value = stack.end() - handle.schema().arguments().size(); value != stack.end();
       ++value) {
    if (value->isTensor()) {
      *value = at::autocast::cached_cast(dtype, value->toTensor(), kDeviceType);
    } else if (value->isTensorList()) {
      *value =
          at::autocast::cached_cast(dtype, at::TensorList(value->toTensorVector()), kDeviceType);
    }
  }
}

template <Cast kCast>
void autocast(const c10::OperatorHandle& handle, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kKey);
  const auto arguments = arguments_of(handle, *stack);
  at::ScalarType dtype =
      kCast == Cast::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
  if constexpr (kCast == Cast::kFloatResult) {
    c10::IValue& result =
        *(stack->end() - arguments.size() + handle.schema().argumentIndexWithName("dtype").value());
    if (result.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kDeviceType))
      result = at::kFloat;
  } else {
    if constexpr (kCast == Cast::kWidest) {
      for (const c10::IValue& value : arguments) {
        if (value.isTensor())
          dtype = at::autocast::prioritize(dtype, value.toTensor(), kDeviceType);
        if (value.isTensorList())
          dtype =
              at::autocast::prioritize(dtype, at::TensorList(value.toTensorVector()), kDeviceType);
      }
    }
    cast_arguments(handle, *stack, dtype);
  }
  handle.callBoxed(stack);
}

// As on CUDA: its gradient can be too large for half precision, which no cast here would cure.
void refuse(const c10::OperatorHandle&, Stack*) {
  TORCH_CHECK(false,
              "binary_cross_entropy and BCELoss are unsafe to autocast: use "
              "binary_cross_entropy_with_logits or BCEWithLogitsLoss, which include the sigmoid.");
}

template <Cast kCast>
void add(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<autocast<kCast>>());
}

}  // namespace

void install_autocast() {
  new_library("_", kKey).fallback(torch::CppFunction::makeFallthrough());
  auto& library = new_library("aten", kKey);
  add<Cast::kLowerPrecision>(library, {AT_FORALL_LOWER_PRECISION_FP(DEVICEHUB_NAME)});
  add<Cast::kFloat>(library, {AT_FORALL_FP32(DEVICEHUB_NAME)});
  add<Cast::kFloat>(library, {"aten::norm.Scalar", "aten::norm.ScalarOpt_dim"});
  library.impl("aten::binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<refuse>());
  add<Cast::kFloatResult>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(DEVICEHUB_NAME)});
  add<Cast::kWidest>(library, {AT_FORALL_PROMOTE(DEVICEHUB_NAME)});
}

}  // namespace devicehub
