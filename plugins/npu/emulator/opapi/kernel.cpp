#include "opapi/kernel.h"

#include <ATen/ops/scalar_tensor.h>

namespace emulator {

Entry symbol(const Operator& op, Entry function) {
  // A program that links to the operators resolves them before `settings` exists.
  const Release first = op.limits.first_release;
  return first == kCann85 || first <= readSettings().cann ? function : nullptr;
}

Tensor wrap(Scalar scalar) {
  Tensor tensor = at::scalar_tensor(scalar, scalar.type());
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

}  // namespace emulator
