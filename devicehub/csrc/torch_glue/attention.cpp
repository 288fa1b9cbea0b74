// Which form scaled_dot_product_attention takes on the device.
#include <ATen/SDPBackend.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "calls/cpu_checks.h"
#include "dispatch/dispatch.h"
#include "runtime/backend.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

using Mask = std::optional<at::Tensor>;

at::Tensor output_of_flash(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           double dropout, bool causal, const Mask& mask,
                           std::optional<double> scale) {
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout,
                                                                     causal, mask, scale));
}

// The fused operator without the logsumexp that only its backward needs, and that a device may have
// to make with further launches.
TORCH_LIBRARY_FRAGMENT(devicehub, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, float dropout_p, bool is_causal, "
      "Tensor? attn_mask, float? scale) -> Tensor");
  library.impl("attention", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(output_of_flash));
}

Operator& output_only() {
  static Operator& op = operator_named("devicehub::attention");
  return op;
}

// Where torch's operator has each of the arguments of ours.
std::vector<int> positions;

// torch takes only the first of this operator's results.
void attend(const c10::OperatorHandle& handle, Stack* stack) {
  const auto given = torch::jit::last(*stack, handle.schema().arguments().size());
  Stack arguments;
  arguments.reserve(positions.size());
  for (int position : positions) arguments.push_back(given[position]);
  dispatch(output_only(), arguments);
  torch::jit::drop(*stack, given.size());
  stack->push_back(std::move(arguments[0]));
  for (const c10::Argument& result : c10::ArrayRef(handle.schema().returns()).slice(1)) {
    const bool is_tensor = result.type()->kind() == c10::TypeKind::TensorType;
    stack->push_back(is_tensor ? c10::IValue(at::Tensor()) : c10::IValue(0));
  }
}

// Subclasses and modes know torch's own operators, and may differentiate later.
bool needs_torchs_operator(const at::Tensor& tensor) {
  return at::isTensorSubclassLike(tensor) || tensor._fw_grad(0).defined() ||
         (tensor.requires_grad() && c10::GradMode::is_enabled());
}

// Programs turn off all but one of CUDA's fused kernels, which take calls that the CPU's does not.
int64_t choose_among_enabled(c10::function_ref<int64_t()> as_on_cpu) {
  const at::Context& context = at::globalContext();
  if (context.userEnabledMathSDP() ||
      !(context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP() ||
        context.userEnabledCuDNNSDP()))
    return as_on_cpu();
  const WithoutWarnings quiet;
  try {
    return as_on_cpu();
  } catch (const c10::Error&) {
    return static_cast<int64_t>(at::SDPBackend::math);
  }
}

// A subclass such as DTensor cannot take the plain causal mask that the unfused form makes.
bool is_real_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) &&
         !c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

// The fused form is the CPU's own operator, so it always has a fallback and a reference.
int64_t choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const Mask& mask, double dropout, bool causal, std::optional<double> scale,
               bool grouped) {
  static const bool fused =
      backend.cpu_kernels ||
      !operator_named("aten::_scaled_dot_product_flash_attention_for_cpu").kernels.empty();
  if (!fused && !is_real_subclass(query)) return static_cast<int64_t>(at::SDPBackend::math);
  const int64_t choice = choose_among_enabled([&] {
    return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale,
                                             grouped);
  });
  if (choice != static_cast<int64_t>(at::SDPBackend::flash_attention) || positions.empty() ||
      needs_torchs_operator(query) || needs_torchs_operator(key) || needs_torchs_operator(value) ||
      (mask && needs_torchs_operator(*mask)))
    return choice;
  return static_cast<int64_t>(at::SDPBackend::overrideable);
}

}  // namespace

void install_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
  if (output_only().kernels.empty()) return;
  constexpr const char* kName = "aten::_scaled_dot_product_fused_attention_overrideable";
  const auto handle = find_handle(kName);
  for (const c10::Argument& argument : output_only().schema().arguments()) {
    const std::string name = argument.name() == "attn_mask" ? "attn_bias" : argument.name();
    const auto position = handle ? handle->schema().argumentIndexWithName(name) : std::nullopt;
    if (!position) {
      TORCH_WARN(
          "This torch has no ", kName, " that takes '", name,
          "', so devicehub::attention goes unused, and attention in inference may be slower.");
      return positions.clear();
    }
    positions.push_back(*position);
  }
  new_library("aten", c10::DispatchKey::PrivateUse1)
      .impl(kName, torch::CppFunction::makeFromBoxedFunction<attend>());
}

}  // namespace devicehub
