#include "dispatch/dispatch.h"

#include <ATen/TracerMode.h>

#include "calls/shape_inference.h"
#include "dispatch/decompose.h"
#include "dispatch/fallback.h"
#include "dispatch/launch_recorder.h"
#include "dispatch/routes.h"
#include "plans/plan_cache.h"
#include "plans/plan_check.h"
#include "runtime/allocator.h"
#include "storage/copy.h"
#include "storage/graph.h"
#include "storage/kernels.h"
#include "storage/lazy_clone.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

using Step = Plan::Step;

template <class Use>
[[gnu::noinline]] bool use_checked(const Call& call, Plan& kept, Use use) {
  Plan fresh(call, false);
  const std::string decided = decisions_of(kept, call);
  if (decided == decisions_of(fresh, call)) return use(kept);
  // The kept one may have learnt by running that a kernel declines, or a decomposition needs the
  // CPU. Then the new one must learn the same, which it cannot inside another decomposition.
  const std::string name = call.describe();
  const bool can_learn = !inside_decomposition() || kept.step != Step::kCpu;
  const bool ran = use(fresh);
  if (can_learn) require_same_plan(name, decided, decisions_of(fresh, call));
  return ran;
}

// `use` gives whether it has run the call.
template <class Use>
bool with_plan(const Call& call, Use use) {
  // A graph keeps what it launches, so it shares no plan with eager calls.
  if (Capture* capture = capture_count ? Stream::current(call.card).capture_for_work() : nullptr)
      [[unlikely]] {
    for (const Call::Item& item : call.tensors) note_use(*capture, *item.tensor);
    Plan once(call, false);
    if (!use(once)) return false;
    for (const at::Tensor& result :
         tensors_in(torch::jit::last(call.stack, call.op.returned.size())))
      note_use(*capture, result);
    return true;
  }
  if (const Signature signature(call); signature.is_complete) [[likely]] {
    PlanCache& cache = PlanCache::of_this_thread();
    std::shared_ptr<Plan> plan = cache.find(signature);
    if (plan && checking_plans.load(std::memory_order_relaxed)) [[unlikely]] {
      return use_checked(call, *plan, use);
    }
    if (!plan && (thread_state.recorder || cache.is_worth_keeping(signature))) {
      plan = std::make_shared<Plan>(call, true);
      cache.insert(signature, plan);
    }
    if (plan) return use(*plan);
  }
  Plan once(call, false);
  return use(once);
}

[[gnu::always_inline]] inline Tensors fresh_results(const Call& call, const Plan& plan) {
  Tensors results;
  if (call.op.destinations.empty()) {
    for (const Spec& spec : *plan.results) results.push_back(new_tensor(spec, call.card));
  }
  return results;
}

// A kernel that cannot know a result's size allocates the most that it could need, and shrinks it.
void give_back_spare_memory(at::Tensor& result) {
  constexpr size_t kNotWorthACopy = 16 << 10;
  const Block* block = result.defined() ? block_of(result.storage().data_ptr()) : nullptr;
  if (!block || block->packing || block->requested < 2 * result.nbytes() + kNotWorthACopy) return;
  const at::Tensor roomy = std::exchange(result, new_tensor(spec_of(result), result.get_device()));
  copy(result, roomy);
}

// False if the kernel declines after all.
bool run_kernel(Call& call, Plan& plan) {
  const bool makes_outputs = plan.kernel->kernel.takes(DH_MAKES_OUTPUTS);
  Tensors results = makes_outputs ? Tensors() : fresh_results(call, plan);
  const auto source_of = [&](const Slot& slot) -> const at::Tensor& {
    return slot.source >= 0 ? *call.tensors[slot.source].tensor : results[~slot.source];
  };

  c10::SmallVector<void*, 8> addresses;
  Tensors temporaries;
  for (const Slot& slot : plan.slots) {
    if (!slot.temporary) [[likely]] {
      addresses.push_back(storage_address(source_of(slot)));
      continue;
    }
    const at::Tensor& temporary =
        temporaries.emplace_back(new_tensor(plan.temporaries[temporaries.size()], call.card));
    if (slot.load) copy(temporary, source_of(slot));
    addresses.push_back(storage_address(temporary));
  }

  c10::IValue number;
  auto* recorder = static_cast<LaunchRecorder*>(thread_state.recorder);
  if (recorder ? !recorder->launch(call, plan, addresses, results, number)
               : !plan.kernel->run(call.op, &call, addresses.data(), results, number))
    return false;
  count_route(call.op, Route::kNative);

  if (!temporaries.empty()) {
    const at::Tensor* temporary = temporaries.begin();
    for (const Slot& slot : plan.slots) {
      if (slot.store) copy(source_of(slot), *temporary);
      temporary += slot.temporary;
    }
  }
  if (makes_outputs) std::ranges::for_each(results, give_back_spare_memory);
  if (makes_outputs && (call.op.served_by != &call.op || call.op.is_out())) {
    call.deliver(results, number);
  } else {
    call.finish(results, number);
  }
  return true;
}

bool run_any_kernel(Call& call, Plan& plan) {
  while (true) {
    if (plan.step == Step::kAdapt) plan.find_kernel(call);
    if (plan.step != Step::kKernel || (plan.narrows && !fits_int32(call))) return false;
    if (run_kernel(call, plan)) return true;
    plan.step = Step::kAdapt;
    plan.reason = "its kernel declined: " + plan.kernel->refusal;
  }
}

void plan_and_run(Call& call);

void run_flattened(Call& call, const Spec& flat) {
  c10::IValue& destination = call.argument(call.op.destinations[0]);
  at::Tensor given = std::exchange(destination, new_tensor(flat, call.card)).toTensor();
  Call inner(call.op, call.stack);
  plan_and_run(inner);
  const Spec shaped = contiguous_spec(given.sizes(), flat.dtype);
  copy(given, tensor_on(call.stack.back().toTensor().storage(), given.dtype(), shaped.sizes,
                        shaped.strides, 0));
  call.stack.back() = std::move(given);
}

void run_plan(Call& call, Plan& plan) {
  if (run_any_kernel(call, plan)) return;
  call.own_arguments();
  if (plan.step == Step::kNothing) {
    Tensors results = fresh_results(call, plan);
    return call.finish(results);
  }
  if (plan.step == Step::kResize) {
    call.resize_destinations(*plan.results);
    return plan_and_run(call);
  }
  if (plan.step == Step::kFlatten) return run_flattened(call, plan.results->front());
  if (plan.step == Step::kCpu) return fall_back(call, plan.reason);
  // Inside another decomposition, this one may merely be barred from calling itself.
  const bool nested = inside_decomposition();
  const uint64_t observations = thread_state.observations;
  std::string reason = plan.reason;
  if (try_decomposing(call, plan.results, reason)) return;
  // One that has looked at values may take the next call, and one that has drawn random numbers
  // must draw them again.
  if (!nested && observations == thread_state.observations) {
    plan.step = Step::kCpu;
    plan.reason = reason;
  }
  fall_back(call, reason);
}

void plan_and_run(Call& call) {
  with_plan(call, [&](Plan& plan) {
    run_plan(call, plan);
    return true;
  });
}

// Gives why no kernel took the call, if none did.
std::optional<std::string> run_only_kernels(Call& call) {
  std::optional<std::string> refusal;
  with_plan(call, [&](Plan& plan) {
    if (!run_any_kernel(call, plan)) refusal = plan.reason;
    return !refusal;
  });
  return refusal;
}

// As with `sum(x, out=y)`, which accumulates in y's dtype.
void default_dtype_to_destination(Call& call) {
  c10::IValue& dtype = call.argument(call.op.dtype_from_destination);
  if (dtype.isNone()) dtype = call.arguments()[call.op.destinations[0]].toTensor().scalar_type();
}

[[gnu::noinline]] void materialize_written(const Call& call) {
  for (const Call::Item& item : call.tensors) {
    if (call.op.writes(item.argument) && item.tensor->is_privateuseone() &&
        item.tensor->has_storage())
      materialize(item.tensor->storage());
  }
}

void route(Call& call) {
  const Operator& op = call.op;
  if (lazy_reference_count.load(std::memory_order_relaxed)) [[unlikely]] {
    materialize_written(call);
  }
  // torch.jit.trace leaves this operator out, and records the one that torch's composite calls.
  if (op.family == Family::kConvolution && at::tracer::impl::is_dispatch_enabled()) [[unlikely]] {
    call.own_arguments();
    return call_composite(op, call.stack);
  }
  if (backend.cpu_kernels && op.runs_on_cpu && !op.served_by && !op.decomposed_by_plugin) {
    call.own_arguments();
    return run_cpu_kernel(call);
  }
  if (op.sparse || (op.runs_on_cpu && !backend.has_kernels)) {
    call.own_arguments();
    call.check_devices();
    std::string reason = op.sparse ? "the core has no sparse or nested form of it"
                                   : "the plugin has no kernel for it";
    if (!backend.has_kernels || !try_decomposing(call, kUnknown, reason)) fall_back(call, reason);
    return;
  }
  if (op.dtype_from_destination >= 0) default_dtype_to_destination(call);
  plan_and_run(call);
}

Operator& copy_operator() {
  static Operator& op = operator_named("aten::copy_").resolved();
  return op;
}

void run_copy(const at::Tensor& to, const at::Tensor& from) {
  BorrowedStack borrowed(to, from, false);
  Call call(copy_operator(), borrowed.stack, &borrowed);
  if (backend.cpu_kernels || thread_state.recorder) call.own_arguments();
  if (backend.cpu_kernels) return run_cpu_kernel(call);
  auto refusal = run_only_kernels(call);
  if (!refusal) return;
  call.own_arguments();
  if (!(is_missing(at::kLong) && try_decomposing(call, kUnknown, *refusal)))
    fall_back(call, *refusal);
}

bool try_copy_kernel(const at::Tensor& to, const at::Tensor& from) {
  if (backend.cpu_kernels) {
    run_copy(to, from);
    return true;
  }
  if (!copy_operator().served_by) return false;
  Stack stack{to, from, false};
  Call call(copy_operator(), stack);
  return !run_only_kernels(call);
}

void run_repack(const at::Tensor& to, const at::Tensor& from) {
  static Operator& op = operator_named("devicehub::repack").resolved();
  Stack stack{from, to};
  Call call(op, stack);
  const auto refusal = run_only_kernels(call);
  TORCH_CHECK(!refusal, backend.name,
              " laid out a format that devicehub::repack cannot convert: ", *refusal);
}

}  // namespace

void dispatch(Operator& op, Stack& stack, BorrowedStack* borrowed) {
  const bool only_shapes = thread_state.inferring_shapes;
  Call call(op.resolved(), stack, borrowed, only_shapes);
  if (thread_state.recorder) [[unlikely]] {
    call.own_arguments();
  }
  if (only_shapes) [[unlikely]] {
    return answer_with_shapes(call);
  }
  const OnCard on_card(call.card);
  naming_failures([&] { route(call); }, [&] { return call.describe(); });
}

bool try_fill_kernel(const at::Tensor& tensor, const at::Scalar& value) {
  static Operator& op = operator_named("aten::fill_.Scalar").resolved();
  if (!op.served_by) return false;
  Stack stack{tensor, value};
  Call call(op, stack);
  return !run_only_kernels(call);
}

void serve_storage_kernels() { storage_kernels = {run_copy, try_copy_kernel, run_repack}; }

}  // namespace devicehub
