#include "dispatch/plan.h"

#include <ATen/MemoryOverlap.h>

#include "dispatch/offer.h"
#include "dispatch/shapes.h"
#include "dispatch/signature.h"
#include "tensors/storage.h"

namespace devicehub {
namespace {

using Step = Plan::Step;

// Most operators refuse such writes and a few allow them; the CPU knows which.
bool has_doubtful_overlap(const Call& call) {
  if (call.op.written.empty()) return false;
  const StorageNumbers storages = number_storages(call);
  for (size_t i = 0; i < storages.size(); ++i) {
    const at::Tensor& written = *call.tensors[i].tensor;
    if (!call.op.writes(call.tensors[i].argument)) continue;
    if (at::has_internal_overlap(written) == at::MemOverlap::Yes) return true;
    for (size_t other = storages[i]; other < storages.size(); ++other) {
      if (storages[other] == storages[i] && other != i &&
          at::get_overlap_status(written, *call.tensors[other].tensor) ==
              at::MemOverlapStatus::Partial) {
        return true;
      }
    }
  }
  return false;
}

bool casts_results(const Operator& op) {
  return op.pointwise || op.name.starts_with("aten::cat.") ||
         op.name.starts_with("aten::_foreach_");
}

// kKernel if the results fit their destinations as they are.
Step fit_destinations(const Call& call, const Specs& results, std::string& reason) {
  const auto destinations = call.destinations();
  Step step = Step::kKernel;
  for (size_t i = 0; i < std::min(destinations.size(), results.size()); ++i) {
    const at::Tensor& destination = *call.tensors[destinations[i]].tensor;
    const Spec& result = results[i];
    if (!result.defined()) continue;
    if (result.dtype != destination.scalar_type() &&
        !(casts_results(call.op) && c10::canCast(result.dtype, destination.scalar_type()))) {
      reason = c10::str("its result is ", result.dtype, " and its destination ",
                        destination.scalar_type());
      return Step::kCpu;
    }
    if (destination.sizes() == result.sizes) continue;
    const auto uses =
        std::count_if(call.tensors.begin(), call.tensors.end(),
                      [&](const Call::Item& item) { return item.tensor->is_same(destination); });
    if (!call.op.is_out() || uses > 1) {
      reason = "its result has another shape than the input that it overwrites";
      return Step::kCpu;
    }
    step = Step::kResize;
  }
  return step;
}

bool has_no_work(const Call& call, const Results& results) {
  const bool writes_nothing =
      std::all_of(call.tensors.begin(), call.tensors.end(), [&](const Call::Item& item) {
        return !call.op.writes(item.argument) || item.tensor->numel() == 0;
      });
  if (!results) return writes_nothing && !call.op.is_out() && !call.op.destinations.empty();
  return writes_nothing && std::all_of(results->begin(), results->end(),
                                       [](const Spec& spec) { return spec.empty(); });
}

}  // namespace

void make_plan(const Call& call, Plan& plan) {
  call.check_devices();
  for (const Call::Item& item : call.tensors) {
    if (item.tensor->is_privateuseone()) check_within_storage(*item.tensor);
  }
  try {
    plan.results = infer_results(call);
  } catch (const c10::Error& error) {
    plan.reason = c10::str("the core cannot work out its results (", error.msg(), ")");
    return;
  }
  if (plan.results) {
    plan.step = fit_destinations(call, *plan.results, plan.reason);
    if (plan.step != Step::kKernel) return;
  }
  if (has_doubtful_overlap(call)) {
    plan.step = Step::kCpu;
    plan.reason = "it writes to memory that overlaps itself or an input";
  } else if (has_no_work(call, plan.results)) {
    plan.step = Step::kNothing;
  } else {
    plan.reason = "the plugin has no kernel for it";
    offer_to_kernels(call, plan);
  }
}

void offer_to_kernels(const Call& call, Plan& plan) {
  // Each kernel first sees the call as raw as it can take it, then with less and less of that.
  constexpr uint32_t kWithheld[] = {0, DH_TAKES_FORMATS, DH_TAKES_FORMATS | DH_TAKES_HOST_SCALARS};
  constexpr int kOffers = std::size(kWithheld);
  const Operator* served_by = call.op.served_by;
  const int count = served_by ? kOffers * static_cast<int>(served_by->kernels.size()) : 0;
  while (plan.next_offer < count) {
    const Kernel& kernel = served_by->kernels[plan.next_offer / kOffers];
    const int level = plan.next_offer % kOffers;
    plan.slots.clear();
    plan.kernel = std::make_unique<KernelCall>(kernel, *served_by, call.card, plan.reused);
    const Outcome outcome = offer(call, kernel.entry->flags & ~kWithheld[level], plan);
    plan.next_offer += outcome.used_formats ? 1 : (outcome.used_host_scalars ? 2 : kOffers) - level;
    if (outcome.accepted) {
      plan.step = Step::kKernel;
      return;
    }
    plan.reason = "its kernel declined: " + plan.kernel->refusal;
  }
  plan.kernel.reset();
  plan.step = Step::kDecompose;
}

}  // namespace devicehub
