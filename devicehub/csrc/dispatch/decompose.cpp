#include "dispatch/decompose.h"

#include <c10/util/ScopeExit.h>

#include "dispatch/detours.h"
#include "dispatch/routes.h"
#include "tensors/copy.h"
#include "tensors/storage.h"

namespace devicehub {
namespace {

Decompositions& python = *new Decompositions;

struct Frame {
  const Operator* op;
  bool from_python;
  bool trial;
  Frame* outer;
  std::string obstacle;
};

thread_local Frame* innermost = nullptr;

Frame* nearest_trial() {
  Frame* frame = innermost;
  while (frame && !frame->trial) frame = frame->outer;
  return frame;
}

bool already_running(const Operator& op, bool from_python) {
  for (const Frame* frame = innermost; frame; frame = frame->outer) {
    if (frame->op == &op && frame->from_python == from_python) return true;
  }
  return false;
}

// Python decompositions write to their arguments last, but lists are written one tensor at a time.
bool can_abandon(const Operator& op, bool from_python) {
  return std::all_of(op.written.begin(), op.written.end(), [&](size_t argument) {
    return from_python &&
           op.schema().arguments()[argument].type()->kind() != c10::TypeKind::ListType;
  });
}

bool aliases_argument(const Call& call, const at::Tensor& result) {
  return std::any_of(call.tensors.begin(), call.tensors.end(), [&](const Call::Item& item) {
    return item.tensor->has_storage() && item.tensor->is_alias_of(result);
  });
}

// Results must not depend on the route: not their dtypes, strides or aliasing either.
void conform(const Call& call, Tensors& results, const Results& expected) {
  const bool known = expected && expected->size() == results.size();
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& result = results[i];
    if (!result.defined() || result.layout() != at::kStrided) continue;
    const Spec spec = known && (*expected)[i].defined() ? (*expected)[i]
                                                        : dense_like(result, result.scalar_type());
    TORCH_CHECK(result.sizes() == spec.sizes, "its result has the shape ", result.sizes(), ", not ",
                c10::IntArrayRef(spec.sizes));
    if (result.scalar_type() != spec.dtype ||
        !same_layout(spec.sizes, spec.strides, result.strides()) || result.is_conj() ||
        result.is_neg() || !result.is_privateuseone() || aliases_argument(call, result)) {
      const at::Tensor fresh = new_tensor(spec, call.card);
      copy(fresh, result);
      result = fresh;
    }
  }
}

// `op` is the call's own operator, or its functional variant.
bool attempt(Call& call, const Operator& op, bool from_python, const Results& expected,
             std::string& reason) {
  if (already_running(op, from_python)) return false;
  const auto arguments = call.arguments().slice(0, op.argument_count);
  Stack stack(arguments.begin(), arguments.end());
  Tensors results;
  {
    const InsideKernel inside;
    Frame frame{&op, from_python, call.op.runs_on_cpu && can_abandon(op, from_python), innermost};
    innermost = &frame;
    const auto restore = c10::make_scope_exit([&] { innermost = frame.outer; });
    const uint64_t failures = failure_count();
    try {
      if (!from_python) {
        call_composite(op, stack);
      } else if (!python.run(op, stack)) {
        return false;
      }
      if (op.destinations.empty()) results = tensors_in(stack);
      if (call.op.destinations.empty()) conform(call, results, expected);
    } catch (const std::exception& error) {
      if (!frame.trial || failure_count() != failures || python.is_interrupt(error)) throw;
      // If the call is invalid, the CPU will now say so in torch's own words.
      const std::string_view text = error.what();
      reason += ", and its decomposition " +
                (frame.obstacle.empty() ? c10::str("failed (", text.substr(0, text.find('\n')), ")")
                                        : frame.obstacle);
      return false;
    }
  }
  count_route(call.op, Route::kDecomposed);
  if (&op != &call.op) {
    call.deliver(results);
  } else {
    c10::IValue number = stack.empty() ? c10::IValue() : stack.back();
    call.finish(results, std::move(number));
  }
  return true;
}

}  // namespace

void set_decompositions(Decompositions decompositions) { python = std::move(decompositions); }

void call_composite(const Operator& op, Stack& stack) {
  for (auto key :
       {c10::DispatchKey::CompositeExplicitAutogradNonFunctional,
        c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::CompositeImplicitAutograd}) {
    if (op.handle.hasKernelForDispatchKey(key))
      return op.handle.callBoxedForDispatchKey(key, stack);
  }
}

bool try_decomposing(Call& call, const Results& expected, std::string& reason) {
  const DetourTimer timer(call, reason);
  const Operator& op = call.op;
  if (python.has(op) && attempt(call, op, true, expected, reason)) return true;
  if (op.functional && op.functional != &op && python.has(*op.functional) &&
      attempt(call, *op.functional, true, expected, reason))
    return true;
  if (op.sparse) return false;
  if (op.composite) return attempt(call, op, false, expected, reason);
  return op.functional && op.functional->composite && op.functional->served_by &&
         !already_running(*op.functional, false) &&
         attempt(call, *op.functional, false, expected, reason);
}

bool inside_decomposition() { return innermost; }

void abandon_trial(const Operator& op, const std::string& reason) {
  Frame* trial = nearest_trial();
  if (!trial) return;
  trial->obstacle = c10::str("needs ", op.name, " (",
                             reason.substr(0, reason.find(", and its decomposition")), ")");
  TORCH_CHECK(false, trial->obstacle);
}

}  // namespace devicehub
