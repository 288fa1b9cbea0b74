#include "torch_glue/registration.h"

#include "dispatch/dispatch.h"
#include "runtime/abi.h"
#include "runtime/backend.h"
#include "torch_glue/install.h"
#include "torch_glue/unboxed.h"

namespace devicehub {
namespace {

using c10::DispatchKey;

struct Pending {
  std::vector<std::pair<c10::OperatorHandle, Kernel>> kernels;
  std::vector<c10::OperatorHandle> decomposed;
} pending;

struct BoxedKernel final : c10::OperatorKernel {
  explicit BoxedKernel(Operator& op) : op(op) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, Stack* stack) {
    dispatch(op, *stack);
  }
  Operator& op;
};

void catch_all(const c10::OperatorHandle& handle, Stack* stack) {
  dispatch(operator_for(handle), *stack);
}

// Its gradient comes from the operators that it is made of, so a kernel would cut autograd off.
bool is_only_implicit(const c10::OperatorHandle& handle) {
  return handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !handle.hasKernelForDispatchKey(DispatchKey::Autograd);
}

void claim(const c10::OperatorHandle& handle, bool has_kernel = false) {
  if (handle.hasKernelForDispatchKey(DispatchKey::PrivateUse1) || is_only_implicit(handle)) return;
  Operator& op = operator_for(handle);
  if (op.name.starts_with("devicehub::")) return;  // only the core calls these
  static auto& libraries = *new std::unordered_map<std::string, torch::Library*>;
  const std::string name_space = op.name.substr(0, op.name.find(':'));
  torch::Library*& library = libraries[name_space];
  if (!library) library = &new_library(name_space, DispatchKey::PrivateUse1);
  if (auto entry = has_kernel ? unboxed_entry(op) : std::nullopt) {
    library->impl(op.name.c_str(), std::move(*entry));
    return;
  }
  library->impl(op.name.c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(op)));
}

void claim_with_variants(const c10::OperatorHandle& handle, bool has_kernel = false) {
  claim(handle, has_kernel);
  for (const auto& variant : variants_of(handle)) claim(variant, has_kernel);
}

TORCH_LIBRARY_FRAGMENT(devicehub, library) {
  // Plugins see only its first argument; `out` is there so that the core can plan it like any call.
  library.def("repack(Tensor self, *, Tensor(a!) out) -> Tensor(a!)");
}

c10::OperatorHandle checked_handle(const std::string& name) {
  const auto handle = find_handle(name);
  TORCH_CHECK(handle, "this torch has no operator ", name,
              "; names look like aten::add.Tensor or aten::relu");
  TORCH_CHECK(!is_only_implicit(*handle), name,
              " is made of other operators, which give it its gradient; write kernels for those");
  return *handle;
}

std::string input_names(const c10::FunctionSchema& schema) {
  std::string names;
  for (const c10::Argument& argument : schema.arguments()) {
    if (!argument.is_out()) names += (names.empty() ? "" : " ") + argument.name();
  }
  return names;
}

}  // namespace

void add_kernels(const dh_kernel_api& api, const std::vector<std::string>& disabled) {
  for (const dh_kernel* address : c10::ArrayRef(api.kernels, api.count)) {
    const dh_kernel entry = read_kernel(address);
    if (std::find(disabled.begin(), disabled.end(), entry.op) != disabled.end()) continue;
    const c10::OperatorHandle handle = checked_handle(entry.op);
    TORCH_CHECK(!entry.arguments || input_names(handle.schema()) == entry.arguments,
                "the kernel for ", entry.op, " was written for the arguments (", entry.arguments,
                "), but this torch has ", handle.schema(), "; update the kernel");
    pending.kernels.emplace_back(handle, Kernel{api.table, entry, address});
  }
}

void add_decomposed_operator(const std::string& name) {
  pending.decomposed.push_back(checked_handle(name));
}

void add_cuda_dtypes(const std::string& name, const std::vector<c10::ScalarType>& dtypes) {
  const auto handle = find_handle(name);
  if (!handle) return;  // in this release of torch
  for (c10::ScalarType dtype : dtypes)
    operator_for(*handle).cuda_dtypes |= uint64_t{1} << static_cast<int>(dtype);
  claim_with_variants(*handle);
}

std::vector<std::string> served_operators(std::vector<std::string> names) {
  for (const auto& [handle, kernel] : pending.kernels) names.push_back(kernel.entry.op);
  for (std::string& name : operators_with_rules()) names.push_back(std::move(name));
  std::vector<std::string> served;
  for (const std::string& name : names) {
    const auto handle = find_handle(name);
    if (!handle) continue;
    served.push_back(name);
    for (const auto& variant : variants_of(*handle))
      served.push_back(c10::toString(variant.operator_name()));
  }
  return served;
}

void forget_kernels() { pending = {}; }

void install_operators() {
  serve_storage_kernels();
  backend.has_kernels = !pending.kernels.empty() || !pending.decomposed.empty();
  for (const auto& [handle, kernel] : pending.kernels) {
    operator_for(handle).kernels.push_back(kernel);
    claim_with_variants(handle, true);
  }
  for (const auto& handle : pending.decomposed) {
    operator_for(handle).decomposed_by_plugin = true;
    claim_with_variants(handle);
  }

  // By name, since a composite kernel would win over the catch-all and split the call.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    const auto handle = dispatcher.findSchema(name);
    if (handle && handle->hasKernelForDispatchKey(DispatchKey::CPU)) claim(*handle);
  }
  for (const std::string& name : kCpuOnlyComposites) claim(find_handle(name).value());
  new_library("_", DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<catch_all>());
}

}  // namespace devicehub
