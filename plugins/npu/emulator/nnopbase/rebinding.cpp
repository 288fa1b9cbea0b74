// Executors that are launched many times, each time perhaps with other addresses.
#include <algorithm>
#include <utility>

#include "nnopbase/executor.h"
#include "runtime/api.h"

namespace emulator {
namespace {

enum class Side { kInputs, kOutputs, kBoth };

// What a client gives to name a tensor of a generated executor. The inputs of the operator's
// definition come first, and then its outputs.
struct Index {
  Side side;
  size_t number;
  // Otherwise each member of a list has a number of its own.
  bool counts_lists_as_one = false;
};

// A scalar, or a whole list of them, is one input. So is a tensor that is absent.
size_t numbersTaken(const Executor& executor, size_t parameter, bool counts_lists_as_one) {
  const Kind kind = executor.op->parameters[parameter].kind;
  if (kind == Kind::kTensorList && !counts_lists_as_one) {
    return std::ranges::count(executor.bindings, parameter, &Binding::parameter);
  }
  return kind <= Kind::kScalarList;
}

std::optional<size_t> numberOf(const Executor& executor, const Binding& binding, Index index) {
  const auto parameters = executor.op->parameters;
  const auto place = [&](size_t i) { return std::pair(parameters[i].role == Role::kWritten, i); };
  const auto isCounted = [&](size_t i) {
    return index.side == Side::kBoth || place(i).first == (index.side == Side::kOutputs);
  };
  if (!isCounted(binding.parameter)) return std::nullopt;
  size_t number = index.counts_lists_as_one ? 0 : binding.member;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (isCounted(i) && place(i) < place(binding.parameter))
      number += numbersTaken(executor, i, index.counts_lists_as_one);
  }
  return number;
}

// A hand-written executor ignores the index, and reads the descriptor at each launch. A generated
// one goes by the index alone, so a wrong one would put the address in another tensor's place.
void bind(Executor& executor, Index index, TensorHandle& tensor, void* address) {
  const bool generated = executor.op->limits.isGenerated();
  std::optional<size_t> right_number;
  for (Binding& binding : executor.bindings) {
    if (binding.descriptor != &tensor) continue;
    if (!generated) return;
    right_number = numberOf(executor, binding, index);
    if (right_number != index.number) continue;
    binding.address = address;
    return;
  }
  require(right_number.has_value(), kRefused, "this aclTensor is not among those that the call ",
          "numbers in the ", executor.op->name, " executor");
  fail(kRefused, "this aclTensor is number ", *right_number, " of the ", executor.op->name,
       " executor, not number ", index.number);
}

void rebind(Executor* handle, Index index, TensorHandle* tensor, void* address) {
  spend(kRebindCost);
  Executor& executor = Executor::get(handle);
  if (tracing()) traceMembers(text("\"op\":\"", executor.op->name, "\",\"index\":", index.number));
  TensorHandle::get(tensor);
  require(executor.repeatable, kBadArgument, "the executor is not repeatable");
  if (address || tensor->layout.numel() > 0) checkAddress(address);
  if (settings.computes()) bind(executor, index, *tensor, address);
  tensor->address = address;
}

void rebindMember(Executor* executor, Side side, size_t number, TensorListHandle* list,
                  size_t member, void* address) {
  const auto& items = TensorListHandle::get(list).items;
  require(member < items.size(), kRefused, "the list has no member ", member);
  rebind(executor, {side, number, true}, items[member], address);
}

}  // namespace

ACL_API int aclSetAclOpExecutorRepeatable(Executor* handle) {
  return reported(__func__, [&] {
    Executor& executor = Executor::get(handle);
    // A generated executor is marked before anything can fail, and its launch then never frees it.
    executor.repeatable = executor.op->limits.isGenerated();
    // What CANN refuses to repeat it does not cache either, so neither does an injected refusal.
    const bool runs_once = std::exchange(executor.runs_once, true);
    mayFail("aclSetAclOpExecutorRepeatable");
    require(!executor.from_cache, kNotRepeatable, "the executor came from CANN's cache");
    require(!executor.sizesOutputs(), kNotRepeatable, "the output shapes depend on the data");
    require(!runs_once, kNotRepeatable, "CANN does not repeat this call of ", executor.op->name);
    executor.repeatable = true;
    executor.runs_once = false;
  });
}

ACL_API int aclSetTensorAddr(Executor* executor, size_t index, TensorHandle* tensor,
                             void* address) {
  return api(__func__, [&] { rebind(executor, {Side::kBoth, index}, tensor, address); });
}

ACL_API int aclSetInputTensorAddr(Executor* executor, size_t index, TensorHandle* tensor,
                                  void* address) {
  return api(__func__, [&] { rebind(executor, {Side::kInputs, index}, tensor, address); });
}

ACL_API int aclSetOutputTensorAddr(Executor* executor, size_t index, TensorHandle* tensor,
                                   void* address) {
  return api(__func__, [&] { rebind(executor, {Side::kOutputs, index}, tensor, address); });
}

ACL_API int aclSetDynamicTensorAddr(Executor* executor, size_t index, size_t member,
                                    TensorListHandle* list, void* address) {
  return api(__func__, [&] { rebindMember(executor, Side::kBoth, index, list, member, address); });
}

ACL_API int aclSetDynamicInputTensorAddr(Executor* executor, size_t index, size_t member,
                                         TensorListHandle* list, void* address) {
  return api(__func__,
             [&] { rebindMember(executor, Side::kInputs, index, list, member, address); });
}

ACL_API int aclSetDynamicOutputTensorAddr(Executor* executor, size_t index, size_t member,
                                          TensorListHandle* list, void* address) {
  return api(__func__,
             [&] { rebindMember(executor, Side::kOutputs, index, list, member, address); });
}

}  // namespace emulator
