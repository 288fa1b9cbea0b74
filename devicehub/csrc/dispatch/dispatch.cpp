#include "dispatch/dispatch.h"

#include "dispatch/decompose.h"
#include "dispatch/fallback.h"
#include "dispatch/plan_cache.h"
#include "dispatch/registration.h"
#include "dispatch/routes.h"
#include "dispatch/shapes.h"
#include "tensors/copy.h"
#include "tensors/formats.h"
#include "tensors/storage.h"

namespace devicehub {
namespace {

using Step = Plan::Step;

std::shared_ptr<Plan> plan_for(const Call& call) {
  if (Stream::current(call.card).capture()) [[unlikely]] {
    // A graph keeps what it launches, so it shares no plan with eager calls.
    auto plan = std::make_shared<Plan>();
    make_plan(call, *plan);
    return plan;
  }
  const Signature signature(call);
  PlanCache& cache = PlanCache::of_this_thread();
  std::shared_ptr<Plan> plan = cache.find(signature);
  if (!plan) [[unlikely]] {
    plan = std::make_shared<Plan>();
    plan->reused = cache.is_recurring(signature);
    make_plan(call, *plan);
    if (plan->reused) cache.insert(signature, plan);
  }
  return plan;
}

Tensors fresh_results(const Call& call, const Plan& plan) {
  Tensors results;
  if (call.op.destinations.empty()) {
    for (const Spec& spec : *plan.results) results.push_back(new_tensor(spec, call.card));
  }
  return results;
}

// False if the kernel declines after all.
bool run_kernel(Call& call, const Plan& plan) {
  const bool makes_outputs = plan.kernel->kernel.takes(DH_MAKES_OUTPUTS);
  Tensors results = makes_outputs ? Tensors() : fresh_results(call, plan);
  const auto source_of = [&](const Slot& slot) -> const at::Tensor& {
    return slot.source >= 0 ? *call.tensors[slot.source].tensor : results[~slot.source];
  };

  c10::SmallVector<void*, 8> addresses;
  Tensors temporaries;
  for (const Slot& slot : plan.slots) {
    if (!slot.temporary.defined()) [[likely]] {
      addresses.push_back(storage_address(source_of(slot)));
      continue;
    }
    const at::Tensor& temporary = temporaries.emplace_back(new_tensor(slot.temporary, call.card));
    if (slot.load) copy(temporary, source_of(slot));
    addresses.push_back(storage_address(temporary));
  }

  c10::IValue number;
  if (!plan.kernel->run(call, addresses.data(), results, number)) return false;
  count_route(call.op, Route::kNative);

  if (!temporaries.empty()) {
    const at::Tensor* temporary = temporaries.begin();
    for (const Slot& slot : plan.slots) {
      if (slot.store) copy(source_of(slot), *temporary);
      temporary += slot.temporary.defined();
    }
  }
  if (makes_outputs && (call.op.served_by != &call.op || call.op.is_out())) {
    call.deliver(results, std::move(number));
  } else {
    call.finish(results, std::move(number));
  }
  return true;
}

bool run_any_kernel(Call& call, Plan& plan) {
  while (plan.step == Step::kKernel) {
    if (run_kernel(call, plan)) return true;
    plan.reason = "its kernel declined: " + plan.kernel->refusal;
    offer_to_kernels(call, plan);
  }
  return false;
}

void run_plan(Call& call, Plan& plan) {
  if (run_any_kernel(call, plan)) return;
  if (plan.step == Step::kNothing) {
    Tensors results = fresh_results(call, plan);
    return call.finish(results);
  }
  if (plan.step == Step::kResize) {
    const auto destinations = call.destinations();
    for (size_t i = 0; i < destinations.size(); ++i) {
      const Spec& result = (*plan.results)[i];
      if (result.defined()) resize_destination(*call.tensors[destinations[i]].tensor, result);
    }
    return run_plan(call, *plan_for(call));
  }
  if (plan.step == Step::kCpu) return fall_back(call, plan.reason);
  const bool nested = inside_decomposition();
  std::string reason = plan.reason;
  if (try_decomposing(call, plan.results, reason)) return;
  // Inside another decomposition, this one may merely have been barred from calling itself.
  if (!nested) {
    plan.step = Step::kCpu;
    plan.reason = reason;
  }
  fall_back(call, reason);
}

// As with `sum(x, out=y)`, which accumulates in y's dtype.
void default_dtype_to_destination(Call& call) {
  c10::IValue& dtype = call.argument(call.op.dtype_from_destination);
  if (dtype.isNone()) dtype = call.arguments()[call.op.destinations[0]].toTensor().scalar_type();
}

Operator& copy_operator() {
  static Operator& op = operator_named("aten::copy_").resolved();
  return op;
}

}  // namespace

void dispatch(Operator& op, Stack& stack) {
  Call call(op.resolved(), stack);
  if (thread_state.probing) [[unlikely]] {
    return answer_probe(call);
  }
  if (backend.cpu_kernels && op.runs_on_cpu && !op.served_by && !plugin_decomposes(op))
    return run_cpu_kernel(call);
  if (op.sparse || (op.runs_on_cpu && !plugin_has_kernels())) {
    call.check_devices();
    std::string reason = op.sparse ? "the core has no sparse or nested form of it"
                                   : "the plugin has no kernel for it";
    if (!plugin_has_kernels() || !try_decomposing(call, kUnknown, reason)) fall_back(call, reason);
    return;
  }
  if (op.dtype_from_destination >= 0) default_dtype_to_destination(call);
  run_plan(call, *plan_for(call));
}

void run_copy(const at::Tensor& to, const at::Tensor& from) {
  Stack stack{to, from, false};
  Call call(copy_operator(), stack);
  if (backend.cpu_kernels) return run_cpu_kernel(call);
  const auto plan = plan_for(call);
  if (!run_any_kernel(call, *plan)) fall_back(call, plan->reason);
}

bool try_copy_kernel(const at::Tensor& to, const at::Tensor& from) {
  if (backend.cpu_kernels) {
    run_copy(to, from);
    return true;
  }
  if (!copy_operator().served_by) return false;
  Stack stack{to, from, false};
  Call call(copy_operator(), stack);
  return run_any_kernel(call, *plan_for(call));
}

void run_repack(const at::Tensor& to, const at::Tensor& from) {
  static Operator& op = operator_named("devicehub::repack").resolved();
  Stack stack{from, to};
  Call call(op, stack);
  const Signature signature(call);
  PlanCache& cache = PlanCache::of_this_thread();
  const bool captured = Stream::current(call.card).capture();
  const std::shared_ptr<Plan> known = captured ? nullptr : cache.find(signature);
  if (known) {
    run_kernel(call, *known);
    return;
  }
  std::string refusal = "it has no kernel devicehub::repack";
  const bool reused = !captured && cache.is_recurring(signature);
  for (const Kernel& kernel : op.kernels) {
    const auto plan = std::make_shared<Plan>();
    plan->slots = {{0}, {1}};
    plan->kernel = std::make_unique<KernelCall>(kernel, op, call.card, reused);
    dh_value* values = plan->kernel->new_values(2);
    for (int slot : {0, 1}) {
      const at::Tensor& tensor = slot ? to : from;
      values[slot] = plan->kernel->tensor_value(spec_of(tensor), 0, slot, slot,
                                                packed_layout(tensor.storage()));
    }
    if (plan->kernel->prepare(call, {values, 1}, {values + 1, 1}, 2) && run_kernel(call, *plan)) {
      if (reused) cache.insert(signature, plan);
      return;
    }
    refusal = plan->kernel->refusal;
  }
  TORCH_CHECK(false, backend.name, " cannot convert a format that it laid out: ", refusal);
}

}  // namespace devicehub
