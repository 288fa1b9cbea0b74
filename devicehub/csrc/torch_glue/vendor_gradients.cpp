// The gradients of vendor operators, where they need no Python: calls that record none, and those
// whose backward is one call of another operator.
#include "torch_glue/vendor_gradients.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "calls/call.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

namespace autograd = torch::autograd;
namespace compiled_autograd = torch::dynamo::autograd;
using autograd::variable_list;

bool names(const std::vector<int>& positions, size_t position) {
  return std::ranges::find(positions, static_cast<int>(position)) != positions.end();
}

variable_list call_backward(const BackwardCall& rule, const at::Tensor& gradient,
                            const Stack& values) {
  variable_list gradients(rule.gives.size());
  if (!gradient.defined()) return gradients;
  Stack stack;
  stack.reserve(rule.sources.size());
  for (int source : rule.sources) {
    stack.push_back(source >= 0                         ? values[source]
                    : source == BackwardCall::kGradient ? c10::IValue(gradient)
                                                        : c10::IValue());
  }
  rule.op.callBoxed(stack);
  for (size_t i = 0; i < gradients.size(); ++i) gradients[i] = std::move(stack[i]).toTensor();
  return gradients;
}

struct VendorBackward final : autograd::Node {
  explicit VendorBackward(const BackwardCall& rule) : rule(rule) {}

  std::string name() const override { return rule.name; }

  Stack unpacked() {
    Stack all = values;
    for (const auto& [position, variable] : saved) all[position] = variable.unpack(getptr());
    return all;
  }

  variable_list apply(variable_list&& gradients) override {
    const std::lock_guard lock(mutex_);
    // The backward operator takes saved results for constants, so it has no derivative itself.
    if (c10::GradMode::is_enabled() && gradients[0].defined())
      return rule.differentiate_definition(gradients[0], unpacked());
    return call_backward(rule, gradients[0], unpacked());
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& [position, variable] : saved) variable.reset_data();
  }

  void compiled_args(compiled_autograd::CompiledNodeArgs& key) const override {
    key.collect(rule.name);
    for (const c10::IValue& value : values) key.collect(value);
    for (const auto& [position, variable] : saved)
      key.collect(position), key.collect(variable, true);
  }

  variable_list apply_with_saved(const variable_list& gradients,
                                 compiled_autograd::SwapSavedVariables& proxies) override {
    for (auto& [position, variable] : saved) proxies.before(variable);
    for (c10::IValue& value : values) proxies.before(value);
    const Stack all = unpacked();
    std::vector<at::TypePtr> types;
    for (const c10::IValue& value : all)
      types.push_back(value.isTensor() ? at::TensorType::get() : value.type());
    const auto& compiler = compiled_autograd::getPyCompilerInterface();
    const std::string bound = compiler->bind_function(
        proxies.get_py_compiler(), rule.name,
        [&rule = rule](const variable_list& given, const Stack& values) {
          return call_backward(rule, given[0], values);
        },
        types, /*is_custom_function=*/true, /*is_traceable=*/true);
    const auto metadata = compiled_autograd::get_input_metadata(next_edges());
    variable_list results = compiler->call_function(
        proxies.get_py_compiler(), "apply_functional", bound, gradients, all,
        compiled_autograd::IValuePacker<std::decay_t<decltype(metadata)>>::pack(metadata));
    for (c10::IValue& value : values) proxies.after(value);
    for (auto& [position, variable] : saved) proxies.after(variable);
    return results;
  }

  const BackwardCall& rule;
  Stack values;  // the arguments and then the results, with None for each tensor
  std::vector<std::pair<size_t, autograd::SavedVariable>> saved;
};

// How torch holds its nodes depends on its release.
template <class Node>
auto new_node(const BackwardCall& rule) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(rule);
  } else {
    return std::shared_ptr<Node>(new Node(rule), [](Node* node) { deleteNode(node); });
  }
}

bool covers(const BackwardCall& rule, c10::ArrayRef<c10::IValue> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined() || names(rule.gives, i))
      continue;
    if (arguments[i].toTensor().requires_grad() || !names(rule.sources, i)) return false;
  }
  return true;
}

void record(const BackwardCall& rule, const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
            Stack& stack) {
  const size_t argument_count = handle.schema().arguments().size();
  const size_t result_count = handle.schema().returns().size();
  const auto arguments = torch::jit::last(stack, argument_count);
  const auto node = new_node<VendorBackward>(rule);
  node->values.resize(argument_count + result_count);
  node->saved.reserve(node->values.size());
  for (size_t i = 0; i < argument_count; ++i) {
    if (!arguments[i].isTensor()) {
      node->values[i] = arguments[i];
    } else if (arguments[i].toTensor().defined()) {
      node->saved.emplace_back(i, autograd::SavedVariable(arguments[i].toTensor(), false));
    }
  }
  for (int position : rule.gives) {
    const c10::IValue& input = arguments[position];
    node->add_next_edge(input.isTensor() && input.toTensor().defined()
                            ? autograd::impl::gradient_edge(input.toTensor())
                            : autograd::Edge());
  }
  {
    const at::AutoDispatchBelowAutograd below;
    handle.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
  }
  const auto results = torch::jit::last(stack, result_count);
  autograd::set_history(results[0].toTensor(), node);
  for (size_t i = 0; i < result_count; ++i) {
    if (names(rule.sources, argument_count + i))
      node->saved.emplace_back(argument_count + i,
                               autograd::SavedVariable(results[i].toTensor(), true));
  }
}

struct Shortcut final : c10::OperatorKernel {
  explicit Shortcut(const BackwardCall* rule) : rule(rule) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    const auto& declared = handle.schema().arguments();
    const auto arguments = torch::jit::last(*stack, declared.size());
    const bool recording = c10::GradMode::is_enabled();
    bool backward = false, forward = false;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool written = declared[i].alias_info() && declared[i].alias_info()->isWrite();
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        backward |= recording && tensor.requires_grad();
        forward |= tensor._fw_grad(0).defined();
        if (written) tensor.unsafeGetTensorImpl()->bump_version();
      });
    }
    if (!backward && !forward) {
      const at::AutoDispatchBelowAutograd below;
      return handle.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (rule && !forward && !keys.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode) &&
        covers(*rule, arguments))
      return record(*rule, handle, keys, *stack);
    handle.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }

  const BackwardCall* rule;
};

}  // namespace

void add_autograd_shortcut(const std::string& name, const BackwardCall* rule) {
  for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::AutogradCPU}) {
    if (!rule && key == c10::DispatchKey::AutogradCPU) continue;
    new_library(name.substr(0, name.find(':')), key)
        .impl(name.c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Shortcut>(rule)));
  }
}

}  // namespace devicehub
