#include "dispatch/plan.h"

#include <ATen/MemoryOverlap.h>

#include "dispatch/offer.h"
#include "dispatch/shapes.h"

#include "tensors/storage.h"

namespace devicehub {
namespace {

using Step = Plan::Step;

// Most operators refuse such writes and a few allow them; the CPU knows which.
bool has_doubtful_overlap(const Call& call) {
  if (call.op.written.empty()) return false;
  const auto& storages = call.storages;
  const auto writes = [&](size_t i) { return call.op.writes(call.tensors[i].argument); };
  for (size_t i = 0; i < storages.size(); ++i) {
    const at::Tensor& tensor = *call.tensors[i].tensor;
    if (writes(i) && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) return true;
    for (size_t earlier = storages[i]; earlier < i; ++earlier) {
      if (storages[earlier] == storages[i] && (writes(i) || writes(earlier)) &&
          at::get_overlap_status(tensor, *call.tensors[earlier].tensor) ==
              at::MemOverlapStatus::Partial) {
        return true;
      }
    }
  }
  return false;
}

bool casts_results(const Operator& op) {
  return op.pointwise || op.family == Family::kCat || op.family == Family::kForeach;
}

// kOffer if the results fit their destinations as they are.
Step fit_destinations(const Call& call, const Specs& results, std::string& reason) {
  const auto destinations = call.destinations();
  Step step = Step::kOffer;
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

Results checked_results(const Call& call, Plan& plan) {
  call.check_devices();
  for (const Call::Item& item : call.tensors) {
    if (item.tensor->is_privateuseone()) check_within_storage(*item.tensor);
  }
  try {
    return infer_results(call);
  } catch (const c10::Error& error) {
    plan.step = Step::kCpu;
    plan.reason = c10::str("the core cannot work out its results (", error.msg(), ")");
    return kUnknown;
  }
}

}  // namespace

Plan::Plan(const Call& call, bool reused) : reused(reused), results(checked_results(call, *this)) {
  if (results && !call.op.destinations.empty()) step = fit_destinations(call, *results, reason);
  if (step != Step::kOffer) return;
  if (has_doubtful_overlap(call)) {
    step = Step::kCpu;
    reason = "it writes to memory that overlaps itself or an input";
  } else if (has_no_work(call, results)) {
    step = Step::kNothing;
  }
}

void Plan::offer_to_kernels(const Call& call) {
  // Each kernel first sees the call as raw as it can take it, then with less and less of that.
  constexpr uint32_t kWithheld[] = {0, DH_TAKES_FORMATS, DH_TAKES_FORMATS | DH_TAKES_HOST_SCALARS};
  constexpr int kOffers = std::size(kWithheld);
  const Operator* served_by = call.op.served_by;
  const int count = served_by ? kOffers * static_cast<int>(served_by->kernels.size()) : 0;
  while (next_offer < count) {
    const Kernel& candidate = served_by->kernels[next_offer / kOffers];
    const int level = next_offer % kOffers;
    slots.clear();
    temporaries.clear();
    kernel.emplace(candidate, *served_by, call.card, reused);
    const Outcome outcome = offer(call, candidate.entry->flags & ~kWithheld[level], *this);
    next_offer += outcome.used_formats ? 1 : (outcome.used_host_scalars ? 2 : kOffers) - level;
    if (outcome.accepted) {
      step = Step::kKernel;
      return;
    }
    reason = "its kernel declined: " + kernel->refusal;
  }
  if (count == 0) reason = "the plugin has no kernel for it";
  kernel.reset();
  step = Step::kDecompose;
}

}  // namespace devicehub
