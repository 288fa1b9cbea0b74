#include "calls/shape_inference.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <bit>

#include "calls/signature.h"
#include "shape_rules/common.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

// Whose composite kernel is running for its shapes.
thread_local const Operator* being_inferred = nullptr;
// Two composites may each end in a variant of the other, whose shapes then come from neither.
constexpr int kDeepestInference = 32;
thread_local int inference_depth = 0;

Results infer_by_composite(const Operator& op, c10::ArrayRef<c10::IValue> inputs) {
  if (inference_depth == kDeepestInference) return kUnknown;
  const InsideKernel inside;
  std::optional<at::DisableRecordFunctionGuard> unprofiled;
  if (at::hasCallbacks()) unprofiled.emplace();
  const Operator* outer = std::exchange(being_inferred, &op);
  const bool was_inferring = std::exchange(thread_state.inferring_shapes, true);
  ++inference_depth;
  const auto restore = c10::make_scope_exit([&] {
    --inference_depth;
    being_inferred = outer;
    thread_state.inferring_shapes = was_inferring;
  });
  Stack stack(inputs.begin(), inputs.end());
  try {
    call_composite(op, stack);
  } catch (const ShapeDependsOnData&) {
    return kUnknown;
  }
  Results specs(std::in_place);
  for (const at::Tensor& result : tensors_in(stack)) {
    const bool dense = !result.defined() || result.is_non_overlapping_and_dense();
    specs->push_back(dense ? spec_of(result) : dense_like(result, result.scalar_type()));
  }
  // An operator that returns a number has to read values for it.
  if (specs->empty()) specs.reset();
  return specs;
}

// Stricter than is_contiguous: a result takes over the stride of a dimension of size 1 too, and
// that decides the memory format of later results.
bool has_plain_strides(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  int64_t step = 1;
  for (size_t dim = sizes.size(); dim-- > 0; step *= sizes[dim]) {
    if (strides[dim] != step) return false;
  }
  return step > 0;
}

// Most pointwise calls have contiguous tensors that broadcast to the shape of the first, and what
// torch says of one such call holds for every shape. Returns that shape, and a hash of all else
// that torch looks at.
std::optional<std::pair<c10::IntArrayRef, uint64_t>> uniform_form(
    const Operator& op, c10::ArrayRef<c10::IValue> inputs) {
  std::optional<c10::IntArrayRef> shape;
  c10::SmallVector<uint64_t, 16> words{
      static_cast<uint64_t>(c10::get_default_dtype_as_scalartype())};
  for (const c10::IValue& value : inputs) {
    if (value.isTensor() && value.toTensor().defined()) {
      const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
      words.append({static_cast<uint64_t>(value.toTensor().scalar_type()),
                    uint64_t{tensor.is_wrapped_number()} << 1 | (tensor.dim() == 0)});
      if (tensor.dim() == 0) continue;
      if (!shape) shape = tensor.sizes();
      if (!has_plain_strides(tensor.sizes(), tensor.strides()) ||
          !broadcasts_to(tensor.sizes(), *shape))
        return std::nullopt;
      words.push_back(tensor.sizes() == *shape);
    } else if (value.isInt()) {
      words.append({'i', static_cast<uint64_t>(value.toInt())});
    } else if (value.isDouble()) {
      words.append({'d', std::bit_cast<uint64_t>(value.toDouble())});
    } else if (value.isString()) {
      words.append({'s', std::hash<std::string>()(value.toStringRef())});
    } else if (value.isNone()) {
      words.push_back('n');
    } else {
      return std::nullopt;
    }
  }
  if (!shape) return std::nullopt;
  return std::pair(*shape, hash_words(words, reinterpret_cast<uint64_t>(&op)));
}

Results infer_pointwise(const Operator& op, c10::ArrayRef<c10::IValue> inputs) {
  struct Known {
    uint64_t hash;
    at::ScalarType result;
  };
  thread_local std::array<Known, 256> table{};
  const auto form = uniform_form(op, inputs);
  if (!form) return infer_by_composite(op, inputs);
  const auto [shape, hash] = *form;
  Known& known = table[hash % table.size()];
  if (known.hash == hash) {
    Results kept = Specs{contiguous_spec(shape, known.result)};
    if (checking_plans.load(std::memory_order_relaxed)) [[unlikely]] {
      require_same_plan(op.name, describe(kept), describe(infer_by_composite(op, inputs)));
    }
    return kept;
  }
  Results results = infer_by_composite(op, inputs);
  if (results && results->size() == 1 && c10::IntArrayRef(results->front().sizes) == shape &&
      has_plain_strides(shape, results->front().strides))
    known = {hash, results->front().dtype};
  return results;
}

// Whether its lists are alike, tensor by tensor, and of a floating dtype, and its numbers are real.
// Every in-place list operator accepts that, and inference would cost a call for each tensor.
bool has_uniform_lists(const Call& call) {
  const auto arguments = call.arguments();
  if (!arguments[0].isList()) return false;
  const auto firsts = arguments[0].toListRef();
  const auto is_real = [](const c10::IValue& value) { return value.isDouble() || value.isInt(); };
  const auto fits = [&](const c10::IValue& item, const c10::IValue& first) {
    if (!item.isTensor()) return is_real(item);
    const at::Tensor& tensor = item.toTensor();
    return tensor.is_floating_point() && tensor.dtype() == first.toTensor().dtype() &&
           tensor.sizes() == first.toTensor().sizes();
  };
  return !firsts.empty() && std::ranges::all_of(arguments, [&](const c10::IValue& value) {
    return value.isList() ? std::ranges::equal(value.toListRef(), firsts, fits) : is_real(value);
  });
}

}  // namespace

Results infer_results(const Call& call) {
  const Operator& op = call.op;
  const Inputs inputs(call.arguments(), op.input_count);
  if (op.rule && op.functional != &op) return op.rule(inputs);
  if (!op.functional) return kUnknown;
  const Operator& functional = *op.functional;
  if (op.family == Family::kForeach && op.served_by == &op && !op.written.empty() && !op.is_out() &&
      has_uniform_lists(call))
    return kUnknown;
  if (functional.rule) {
    if (Results results = functional.rule(inputs)) return results;
  }
  const bool can_infer =
      functional.structured || (functional.composite && functional.written.empty());
  // With `zero_` and its like, the functional variant would only clone and call them.
  const bool is_own_source = op.served_by == &op && !functional.structured && !op.written.empty() &&
                             call.tensors.size() == 1;
  if (!can_infer || is_own_source || being_inferred == &functional) return kUnknown;
  return functional.pointwise ? infer_pointwise(functional, call.inputs())
                              : infer_by_composite(functional, call.inputs());
}

void answer_with_shapes(Call& call) {
  const Operator& op = call.op;
  Tensors results;
  const bool in_place = !op.is_out() && !op.destinations.empty();
  if (being_inferred && op.functional == being_inferred &&
      (in_place || (op.is_out() && being_inferred->structured)))
    return call.finish(results);
  const Results specs = infer_results(call);
  if (!specs && !in_place) throw ShapeDependsOnData();
  if (op.is_out()) {
    call.resize_destinations(*specs);
  } else if (!in_place) {
    for (const Spec& spec : *specs) results.push_back(new_tensor(spec, call.card));
  }
  call.finish(results);
}

}  // namespace devicehub
