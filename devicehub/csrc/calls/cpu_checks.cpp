#include "calls/cpu_checks.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>

#include <bit>

namespace devicehub {
namespace {

// Whether the CPU's kernel raises when `stand_in` replaces each of the device's tensors.
bool cpu_refuses(const Call& call, at::Tensor (*stand_in)(const at::Tensor&)) {
  if (!call.op.runs_on_cpu || call.op.handle.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const InsideKernel inside;
  const at::DisableRecordFunctionGuard unprofiled;
  const WithoutWarnings quiet;
  try {
    Stack stack;
    for (const c10::IValue& value : call.arguments()) {
      stack.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
        return tensor.is_cpu() ? tensor : stand_in(tensor);
      }));
      if (value.isDevice()) stack.back() = c10::Device(c10::DeviceType::CPU);
    }
    call.op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  } catch (const c10::NotImplementedError&) {
    return false;  // for want of a dtype
  } catch (const c10::Error&) {
    return true;
  }
  return false;
}

at::Tensor zeros_like(const at::Tensor& tensor) {
  const at::Tensor zeros = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  std::fill_n(static_cast<char*>(zeros.mutable_data_ptr()), zeros.nbytes(), 0);
  return zeros;
}

// Not zeros, which integers cannot be divided by. The rank matters to the result's dtype.
at::Tensor single_one(const at::Tensor& tensor) {
  const c10::DimVector sizes(tensor.dim(), 1);
  return at::Tensor(at::detail::empty_cpu(sizes, tensor.scalar_type())).fill_(1);
}

// Errs towards yes, which costs only the question.
bool may_not_fit(const Call& call, const c10::IValue& value) {
  if (value.isList())
    return std::ranges::any_of(value.toListRef(),
                               [&](auto& item) { return may_not_fit(call, item); });
  if (!value.isInt() && !value.isDouble()) return value.isComplexDouble();
  const double number = value.isInt() ? value.toInt() : value.toDouble();
  if (number >= 0 && number <= INT8_MAX) return false;
  return std::ranges::any_of(call.tensors, [&](const Call::Item& item) {
    const at::ScalarType dtype = item.tensor->scalar_type();
    if (!c10::isIntegralType(dtype, false)) {
      const double most = dtype == at::kHalf ? 65504 : 3e38;
      return std::isfinite(number) && std::abs(number) > most;
    }
    const double half = std::ldexp(1, 8 * c10::elementSize(dtype) - 1);
    return number >= half || number < (c10::isSignedType(dtype) ? -half : 0);
  });
}

}  // namespace

bool cpu_refuses_empty_call(const Call& call) {
  constexpr int64_t kMostElements = 1 << 16;
  if (call.op.pointwise || call.op.family != Family::kOther || call.tensors.empty()) return false;
  int64_t elements = 0;
  for (const Call::Item& item : call.tensors) elements += item.tensor->numel();
  return elements <= kMostElements && cpu_refuses(call, zeros_like);
}

bool cpu_refuses_dtypes(const Call& call, const Results& results) {
  const Operator& op = call.op;
  if (!op.pointwise && op.family != Family::kForeach) return false;
  // An in-place update from other tensors always casts, and is too common to ask about.
  bool doubtful =
      op.pointwise && results && !op.destinations.empty() &&
      (op.is_out() || call.tensors.size() == 1) &&
      call.argument(op.destinations[0]).toTensor().scalar_type() != results->front().dtype;
  for (uint64_t left = op.number_arguments; left && !doubtful; left &= left - 1)
    doubtful = may_not_fit(call, call.argument(std::countr_zero(left)));
  return doubtful && cpu_refuses(call, single_one);
}

}  // namespace devicehub
