#include "opapi/kernel.h"

#include <ATen/ops/scalar_tensor.h>

#include <map>

namespace emulator {

static auto& legacyOperators() {
  static auto& by_name = *new std::map<std::string_view, LegacyOperator>;
  return by_name;
}

bool enrol(const LegacyOperator& legacy) {
  return legacyOperators().emplace(legacy.op.name, legacy).second;
}

const LegacyOperator* findLegacy(std::string_view name) {
  const auto found = legacyOperators().find(name);
  return found == legacyOperators().end() ? nullptr : &found->second;
}

Entry symbol(const Operator& op, Entry function) {
  // A program that links to the operators resolves them before `settings` exists.
  const Release first = op.limits.first_release;
  return first == kCann85 || first <= readSettings().cann ? function : nullptr;
}

void assign(In to, In value) {
  require(to.sizes() == value.sizes(), kRefused, "an output has shape ", to.sizes().vec(), ", not ",
          value.sizes().vec());
  to.copy_(value);
}

Tensor wrap(Scalar scalar) {
  Tensor tensor = at::scalar_tensor(scalar, scalar.type());
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

}  // namespace emulator
