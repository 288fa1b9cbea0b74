#include "plans/plan.h"

#include <ATen/MemoryOverlap.h>

#include <ranges>

#include "calls/cpu_checks.h"
#include "calls/shape_inference.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

using Step = Plan::Step;

// Whether `test` holds for two positions in the call whose spans of memory meet, one of them
// written.
template <class Test>
bool any_written_pair(const Call& call, Test test) {
  if (call.op.written.empty()) return false;
  if (std::ranges::equal(call.storages, std::views::iota(0, int(call.storages.size()))))
    return false;
  struct Span {
    int storage;
    size_t begin, end, position;
    auto operator<=>(const Span&) const = default;
  };
  c10::SmallVector<Span, 4> spans;
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const at::Tensor& tensor = *call.tensors[i].tensor;
    const size_t begin = tensor.storage_offset() * tensor.itemsize();
    if (tensor.numel()) spans.push_back({call.storages[i], begin, begin + span_bytes(tensor), i});
  }
  std::ranges::sort(spans);
  const auto writes = [&](size_t i) { return call.op.writes(call.tensors[i].argument); };
  for (auto a = spans.begin(); a != spans.end(); ++a) {
    for (auto b = a + 1; b != spans.end() && b->storage == a->storage && b->begin < a->end; ++b) {
      const auto [i, j] = std::minmax(a->position, b->position);
      if ((writes(i) || writes(j)) && test(i, j)) return true;
    }
  }
  return false;
}

// Most operators refuse such writes and a few allow them; the CPU knows which. `only_forbidden`
// leaves out those that a resize of the destination may cure.
bool has_doubtful_overlap(const Call& call, bool only_forbidden) {
  if (only_forbidden && !call.op.kept_apart) return false;
  for (const Call::Item& item : call.tensors) {
    if (call.op.writes(item.argument) &&
        at::has_internal_overlap(*item.tensor) == at::MemOverlap::Yes)
      return true;
  }
  return any_written_pair(call, [&](size_t i, size_t j) {
    const Call::Item &a = call.tensors[i], &b = call.tensors[j];
    const auto status = at::get_overlap_status(*a.tensor, *b.tensor);
    const size_t input = call.op.writes(b.argument) ? a.argument : b.argument;
    return status == at::MemOverlapStatus::Partial ||
           (status == at::MemOverlapStatus::Full && call.op.kept_apart >> (input % 64) & 1);
  });
}

// torch goes through lists item by item, so an item sees what the earlier ones wrote. A kernel may
// take them all at once.
bool has_dependent_items(const Call& call) {
  if (call.op.written.empty() || !call.arguments()[call.op.written[0]].isList()) return false;
  const auto item_of = [&](size_t position) -> ptrdiff_t {
    const size_t argument = call.tensors[position].argument;
    if (!call.arguments()[argument].isList()) return -1;
    return &call.tensors[position] -
           std::ranges::lower_bound(call.tensors, argument, {}, &Call::Item::argument);
  };
  return any_written_pair(call, [&](size_t i, size_t j) { return item_of(i) != item_of(j); });
}

// As a real number, which is all that a kernel could be given, it would lose its low bits.
bool needs_whole_uint64(const Call& call) {
  const auto is_huge = [](const c10::IValue& value) {
    if (!value.isTensor()) return is_number(value) && exceeds_int64(value.toScalar());
    const at::Tensor& tensor = value.toTensor();
    return tensor.defined() && tensor.scalar_type() == at::kUInt64 && tensor.is_cpu() &&
           tensor.dim() == 0 && exceeds_int64(tensor.item());
  };
  const auto holds_integers = [](const Call::Item& item) {
    return item.tensor->is_privateuseone() && c10::isIntegralType(item.tensor->scalar_type(), true);
  };
  return std::ranges::any_of(call.tensors, holds_integers) &&
         std::ranges::any_of(call.inputs(), is_huge);
}

bool casts_results(const Operator& op) {
  return op.pointwise || op.family == Family::kCat || op.family == Family::kForeach;
}

// kAdapt if the results fit their destinations as they are.
Step fit_destinations(const Call& call, const Specs& results, std::string& reason) {
  const auto destinations = call.destinations();
  Step step = Step::kAdapt;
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
    if (call.op.family == Family::kRange && result.sizes.size() == 1 &&
        destination.numel() == result.sizes[0])
      return Step::kFlatten;
    const auto uses = std::ranges::count_if(call.tensors, [&](const Call::Item& item) {
      return item.tensor->is_alias_of(destination) && same_view(*item.tensor, destination);
    });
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
  const uint64_t failures = failure_count();
  try {
    return infer_results(call);
  } catch (const c10::Error& error) {
    if (failure_count() != failures) throw;
    plan.step = Step::kCpu;
    plan.reason = c10::str("the core cannot work out its results (", error.msg(), ")");
    return kUnknown;
  }
}

}  // namespace

Plan::Plan(const Call& call, bool reused) : reused(reused), results(checked_results(call, *this)) {
  if (results && !call.op.destinations.empty()) step = fit_destinations(call, *results, reason);
  if (step == Step::kCpu) return;
  const bool fits = step == Step::kAdapt;
  if (fits && has_dependent_items(call)) {
    step = Step::kDecompose;
    reason = "items of its lists share memory";
  } else if (has_doubtful_overlap(call, !fits)) {
    step = Step::kCpu;
    reason = "it writes to memory that overlaps itself or an input";
  } else if (fits && cpu_refuses_dtypes(call, results)) {
    step = Step::kCpu;
    reason = "the CPU may refuse its destination's dtype, or a number";
  } else if (fits && has_no_work(call, results)) {
    step = cpu_refuses_empty_call(call) ? Step::kCpu : Step::kNothing;
    reason = "the CPU may refuse these empty tensors";
  } else if (fits && needs_whole_uint64(call)) {
    step = Step::kDecompose;
    reason = "a number is past the range of int64";
  }
}

void Plan::find_kernel(const Call& call) {
  // Each kernel first sees the call as raw as it can take it, then with less and less of that.
  constexpr uint32_t kWithheld[] = {0, DH_TAKES_FORMATS, DH_TAKES_FORMATS | DH_TAKES_HOST_SCALARS};
  constexpr int kAdaptations = std::size(kWithheld);
  const Operator* served_by = call.op.served_by;
  const int count = served_by ? kAdaptations * static_cast<int>(served_by->kernels.size()) : 0;
  while (next_adaptation < count) {
    const Kernel& candidate = served_by->kernels[next_adaptation / kAdaptations];
    const int level = next_adaptation % kAdaptations;
    slots.clear();
    temporaries.clear();
    kernel.emplace(candidate, *served_by, call.card, reused);
    const KernelAnswer answer =
        adapt(call, results, candidate.entry.flags & ~kWithheld[level], *this);
    next_adaptation +=
        answer.used_formats ? 1 : (answer.used_host_scalars ? 2 : kAdaptations) - level;
    if (answer.accepted) {
      step = Step::kKernel;
      if (narrows)
        reason = "its kernel declined: the device lacks int64, and int32 may be too small";
      return;
    }
    reason = "its kernel declined: " + kernel->refusal;
  }
  if (count == 0) reason = "the plugin has no kernel for it";
  kernel.reset();
  step = Step::kDecompose;
}

}  // namespace devicehub
