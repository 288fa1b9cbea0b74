// A vendor operator's gradient is recorded in Python. This spares the calls that need none.
#include "calls/call.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

void shortcut(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
  const auto& declared = handle.schema().arguments();
  const auto arguments = torch::jit::last(*stack, declared.size());
  const bool recording = c10::GradMode::is_enabled();
  bool differentiated = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool written = declared[i].alias_info() && declared[i].alias_info()->isWrite();
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      differentiated |= (recording && tensor.requires_grad()) || tensor._fw_grad(0).defined();
      if (written) tensor.unsafeGetTensorImpl()->bump_version();
    });
  }
  if (differentiated) return handle.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  const at::AutoDispatchBelowAutograd below;
  handle.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

void add_autograd_shortcut(const std::string& name) {
  new_library(name.substr(0, name.find(':')), c10::DispatchKey::AutogradPrivateUse1)
      .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<shortcut>());
}

}  // namespace devicehub
