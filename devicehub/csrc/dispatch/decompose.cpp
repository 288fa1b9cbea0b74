#include "dispatch/decompose.h"

#include <c10/util/ScopeExit.h>

#include "dispatch/missing_kernels.h"
#include "dispatch/routes.h"
#include "storage/copy.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

Decompositions& python = *new Decompositions;

struct Frame {
  const Operator* op;
  Source source;
  bool is_attempt;  // it can be abandoned
  Frame* outer;
  std::string obstacle;
};

thread_local Frame* innermost = nullptr;

Frame* nearest_attempt() {
  Frame* frame = innermost;
  while (frame && !frame->is_attempt) frame = frame->outer;
  return frame;
}

bool already_running(const Operator& op, Source source) {
  for (const Frame* frame = innermost; frame; frame = frame->outer) {
    if (frame->op == &op && frame->source == source) return true;
  }
  return false;
}

// Python decompositions write to their arguments last, but lists are written one tensor at a time.
bool can_abandon(const Operator& op, Source source) {
  if (source == Source::kCuda) return false;
  return std::all_of(op.written.begin(), op.written.end(), [&](size_t argument) {
    return source == Source::kPython &&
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
    if (!result.defined() || result.layout() != at::kStrided || result.is_nested()) continue;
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
bool decompose(Call& call, const Operator& op, Source source, const Results& expected,
               std::string& reason) {
  if (already_running(op, source)) return false;
  const auto arguments = call.arguments().slice(0, op.argument_count);
  Stack stack(arguments.begin(), arguments.end());
  Tensors results;
  {
    const InsideKernel inside;
    Frame frame{&op, source, call.op.runs_on_cpu && can_abandon(op, source), innermost};
    innermost = &frame;
    const auto restore = c10::make_scope_exit([&] { innermost = frame.outer; });
    const uint64_t failures = failure_count();
    try {
      if (source == Source::kComposite) {
        call_composite(op, stack);
      } else if (!python.run(op, source, stack)) {
        return false;
      }
      if (op.destinations.empty()) results = tensors_in(stack);
      if (call.op.destinations.empty()) conform(call, results, expected);
    } catch (const std::exception& error) {
      if (!frame.is_attempt || failure_count() != failures || python.is_interrupt(error)) throw;
      // What failed of itself, and not for want of a kernel, may work for the next call.
      thread_state.observations += frame.obstacle.empty();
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
    call.finish(results, stack);
  }
  return true;
}

bool decompose_in_python(Call& call, Source source, const Results& expected, std::string& reason) {
  const Operator& op = call.op;
  if (python.has(op, source) && decompose(call, op, source, expected, reason)) return true;
  return op.functional && op.functional != &op && python.has(*op.functional, source) &&
         decompose(call, *op.functional, source, expected, reason);
}

bool has_cuda_dtype(const Call& call) {
  const auto is_cudas = [&](int64_t dtype) { return call.op.cuda_dtypes >> (dtype % 64) & 1; };
  for (const Call::Item& item : call.tensors) {
    if (is_cudas(static_cast<int64_t>(item.tensor->scalar_type()))) return true;
  }
  for (size_t i = 0; i < call.op.input_count; ++i) {
    const c10::IValue& value = call.arguments()[i];
    if (value.isInt() && call.op.schema().arguments()[i].name().ends_with("dtype") &&
        is_cudas(value.toInt()))
      return true;
  }
  return false;
}

}  // namespace

void set_decompositions(Decompositions decompositions) { python = std::move(decompositions); }

bool try_decomposing(Call& call, const Results& expected, std::string& reason) {
  const MissingKernelTimer timer(call, reason);
  const Operator& op = call.op;
  constexpr Source kComposite = Source::kComposite;
  if (decompose_in_python(call, Source::kPython, expected, reason)) return true;
  if (op.sparse) return false;
  if (op.composite) return decompose(call, op, kComposite, expected, reason);
  return op.functional && op.functional->composite && op.functional->served_by &&
         decompose(call, *op.functional, kComposite, expected, reason);
}

bool try_as_cuda_does(Call& call) {
  if (!call.op.cuda_dtypes || !has_cuda_dtype(call)) return false;
  std::string reason;
  return decompose_in_python(call, Source::kCuda, kUnknown, reason);
}

bool fits_int32(const Call& call) {
  const InsideKernel inside;
  ++thread_state.observations;
  return python.fits_int32(call);
}

bool inside_decomposition() { return innermost; }

void abandon_attempt(const Operator& op, const std::string& reason) {
  Frame* attempt = nearest_attempt();
  if (!attempt) return;
  // An operator that only lacks a kernel is not the cause if a kernel further in has declined.
  constexpr std::string_view kDeclined = "its kernel declined";
  constexpr std::string_view kNeeds = ", and its decomposition needs ";
  const std::string own = reason.substr(0, reason.find(", and its decomposition"));
  const size_t inner = reason.find(kNeeds);
  attempt->obstacle = inner != std::string::npos && !own.starts_with(kDeclined) &&
                              reason.find(kDeclined, inner) != std::string::npos
                          ? "needs " + reason.substr(inner + kNeeds.size())
                          : c10::str("needs ", op.name, " (", own, ")");
  TORCH_CHECK(false, attempt->obstacle);
}

}  // namespace devicehub
