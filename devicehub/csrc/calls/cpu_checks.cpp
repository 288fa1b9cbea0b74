#include "calls/cpu_checks.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>

namespace devicehub {

bool cpu_refuses_zeros(const Call& call) {
  const InsideKernel inside;
  const at::DisableRecordFunctionGuard unprofiled;
  const WithoutWarnings quiet;
  Stack stack;
  for (const c10::IValue& value : call.arguments()) {
    stack.push_back(map_tensors(value, [](const at::Tensor& tensor) -> at::Tensor {
      if (tensor.is_cpu()) return tensor;
      const at::Tensor zeros = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
      std::fill_n(static_cast<char*>(zeros.mutable_data_ptr()), zeros.nbytes(), 0);
      return zeros;
    }));
    if (value.isDevice()) stack.back() = c10::Device(c10::DeviceType::CPU);
  }
  try {
    call.op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  } catch (const c10::NotImplementedError&) {
    return false;  // for want of a dtype
  } catch (const c10::Error&) {
    return true;
  }
  return false;
}

}  // namespace devicehub
