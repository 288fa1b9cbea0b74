// Sparse tensors are dense tensors of indices and values, so every device has them.
#include "calls/call.h"
#include "dispatch/dispatch.h"
#include "runtime/streams.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

using c10::DispatchKey;

// torch's CPU kernels for these only call other operators on the parts. The rest read memory
// themselves, and would crash on a device's.
constexpr std::string_view kSafeIfSparse =
    "_nnz _to_dense clone copy dense_dim empty empty_like is_pinned resize_as_sparse sparse_dim "
    "values zero abs angle asin asinh atan atanh ceil deg2rad erf erfinv expm1 floor frac isinf "
    "isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign signbit sin sinh "
    "sqrt tan tanh trunc";
constexpr std::string_view kSafeInCoo =
    "_coalesced _dimI _dimV _indices _sparse_coo_tensor_with_dims "
    "_sparse_coo_tensor_with_dims_and_tensors _values copy_sparse_to_sparse div indices "
    "is_coalesced pow sparse_resize sparse_resize_and_clear unsqueeze view_as_complex "
    "view_as_real zeros";
constexpr std::string_view kSafeInCompressed =
    "_conj_physical ccol_indices col_indices conj_physical crow_indices fill normal resize "
    "row_indices";

// A nested tensor is one dense buffer, with its shapes on the CPU.
constexpr std::string_view kSafeInNested =
    "_nested_tensor_size _nested_tensor_storage_offsets _nested_tensor_strides _to_copy alias "
    "chunk clone copy detach empty_like is_same_size narrow select split_with_sizes squeeze "
    "transpose unbind unsqueeze values view";

template <DispatchKey kCpuKey>
void borrow(const c10::OperatorHandle& handle, Stack* stack) {
  const int card = card_of(torch::jit::last(*stack, handle.schema().arguments().size()));
  const OnCard on_card(resolve_card(card));
  handle.callBoxedForDispatchKey(kCpuKey, *stack);
}

void dispatch_sparse(const c10::OperatorHandle& handle, Stack* stack) {
  dispatch(operator_for(handle, true), *stack);
}

template <DispatchKey kCpuKey>
void install(DispatchKey key, std::string_view safe) {
  auto& library = new_library("aten", key);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    const auto handle = dispatcher.findSchema(name);
    if (!handle || !handle->hasKernelForDispatchKey(kCpuKey)) continue;
    std::string_view bare = std::string_view(name.name).substr(6);
    if (bare.ends_with('_')) bare.remove_suffix(1);
    const bool borrowed =
        is_listed(bare, safe) || (safe != kSafeInNested && is_listed(bare, kSafeIfSparse));
    library.impl(c10::toString(name).c_str(),
                 borrowed ? torch::CppFunction::makeFromBoxedFunction<borrow<kCpuKey>>()
                          : torch::CppFunction::makeFromBoxedFunction<dispatch_sparse>());
  }
}

}  // namespace

void install_sparse() {
  install<DispatchKey::NestedTensorCPU>(DispatchKey::NestedTensorPrivateUse1, kSafeInNested);
  install<DispatchKey::SparseCPU>(DispatchKey::SparsePrivateUse1, kSafeInCoo);
  install<DispatchKey::SparseCsrCPU>(DispatchKey::SparseCsrPrivateUse1, kSafeInCompressed);
  new_library("aten", DispatchKey::PrivateUse1)
      .impl("_nested_view_from_buffer",
            torch::CppFunction::makeFromBoxedFunction<borrow<DispatchKey::CPU>>());
}

}  // namespace devicehub
