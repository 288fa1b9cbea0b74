#include "dispatch/attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "dispatch/operator.h"
#include "runtime/backend.h"

namespace devicehub {
namespace {

// The fused form is the CPU's own operator, so it always has a fallback and a reference.
int64_t choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const std::optional<at::Tensor>& mask, double dropout, bool causal,
               std::optional<double> scale, bool grouped) {
  static const bool fused =
      backend.cpu_kernels ||
      !operator_named("aten::_scaled_dot_product_flash_attention_for_cpu").kernels.empty();
  if (!fused) return static_cast<int64_t>(at::SDPBackend::math);
  return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale,
                                           grouped);
}

}  // namespace

void install_attention_choice() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
}

}  // namespace devicehub
