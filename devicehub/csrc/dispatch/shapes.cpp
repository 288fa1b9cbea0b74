#include "dispatch/shapes.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>

#include "dispatch/call.h"
#include "dispatch/decompose.h"
#include "runtime/thread_state.h"
#include "tensors/storage.h"

namespace devicehub {
namespace {

Results probe(const Operator& op, c10::ArrayRef<c10::IValue> inputs) {
  const InsideKernel inside;
  const Operator* outer = std::exchange(thread_state.probing, &op);
  const auto restore = c10::make_scope_exit([&] { thread_state.probing = outer; });
  Stack stack(inputs.begin(), inputs.end());
  try {
    call_composite(op, stack);
  } catch (const ShapeDependsOnData&) {
    return kUnknown;
  }
  Specs specs;
  for (const at::Tensor& result : tensors_in(stack)) {
    const bool dense = !result.defined() || result.is_non_overlapping_and_dense();
    specs.push_back(dense ? spec_of(result) : dense_like(result, result.scalar_type()));
  }
  // An operator that returns a number has to read values for it.
  return specs.empty() ? kUnknown : Results(std::move(specs));
}

}  // namespace

Results infer_results(const Call& call) {
  const Operator& op = call.op;
  const Inputs inputs(call.arguments(), op.input_count);
  if (op.rule && op.functional != &op) return op.rule(inputs);
  if (!op.functional) return kUnknown;
  const Operator& functional = *op.functional;
  if (functional.rule) {
    if (Results results = functional.rule(inputs)) return results;
  }
  const bool can_probe =
      functional.structured || (functional.composite && functional.written.empty());
  return can_probe && thread_state.probing != &functional ? probe(functional, call.inputs())
                                                          : kUnknown;
}

void answer_probe(Call& call) {
  const Operator& op = call.op;
  const Operator& probed = *thread_state.probing;
  Tensors results;
  const bool in_place = !op.is_out() && !op.destinations.empty();
  if (op.functional == &probed && (in_place || (op.is_out() && probed.structured)))
    return call.finish(results);
  const Results specs = infer_results(call);
  if (!specs && !in_place) throw ShapeDependsOnData();
  if (op.is_out()) {
    const auto destinations = call.destinations();
    for (size_t i = 0; i < destinations.size(); ++i) {
      resize_destination(*call.tensors[destinations[i]].tensor, (*specs)[i]);
    }
  } else if (!in_place) {
    for (const Spec& spec : *specs) results.push_back(new_tensor(spec, call.card));
  }
  call.finish(results);
}

}  // namespace devicehub
