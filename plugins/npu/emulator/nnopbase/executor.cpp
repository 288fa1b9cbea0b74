// Phase two, and executors that are launched many times.
#include "nnopbase/executor.h"

#include <algorithm>

#include "runtime/memory.h"
#include "runtime/sanitizer.h"

namespace emulator {
namespace {

// Runs on the stream, so memory that was freed in the meantime is caught here.
std::vector<Shape> execute(const Device& card, const Call& call,
                           const std::vector<void*>& addresses, void* workspace) {
  if (!mayRunKernel()) return {};
  const char* name = call.op->name;
  mayFail(name, /*as_kernel=*/true);
  std::vector<char*> memory(addresses.size());
  for (size_t i = 0; i < memory.size(); ++i) {
    const size_t bytes = call.tensors[i].extent() * itemSize(call.tensors[i].dtype);
    if (bytes > 0) memory[i] = reach(name, card, addresses[i], bytes);
  }
  if (call.workspace)
    std::memset(reach(name, card, workspace, call.workspace), kPoison, call.workspace);
  return call.op->runner(call, memory);
}

void publishShapes(const Executor& executor, const std::vector<Shape>& shapes) {
  auto shape = shapes.begin();
  for (const Binding& binding : executor.bindings) {
    if (executor.op->parameters[binding.parameter].role == Role::kSized && shape != shapes.end()) {
      binding.descriptor->layout.shape = *shape++;
    }
  }
}

Access accessOf(const Layout& layout, const void* storage, bool writes) {
  const size_t item = itemSize(layout.dtype);
  if (isPrivate(layout.format)) return {storage, layout.extent() * item, writes};
  std::vector<Step> axes;
  for (int64_t axis = 0; axis < layout.rank(); ++axis) {
    axes.push_back({size_t(layout.shape[axis]), layout.strides[axis] * item});
  }
  const char* first = static_cast<const char*>(storage) + layout.offset * item;
  return Access::ofView(first, item, std::move(axes), writes);
}

std::vector<Access> accessesOf(const Executor& executor, void* workspace) {
  if (!settings.sanitize) return {};
  const Call& call = *executor.call;
  std::vector<Access> accesses{{workspace, call.workspace, true}};
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    for (const int index : call.arguments[i].tensors) {
      if (index == Argument::kAbsent || call.tensors[index].numel() == 0) continue;
      accesses.push_back(accessOf(call.tensors[index], executor.bindings[index].address,
                                  call.op->parameters[i].role != Role::kRead));
    }
  }
  return accesses;
}

void submit(const Executor& executor, void* workspace, Stream& stream) {
  std::vector<void*> addresses;
  addresses.reserve(executor.bindings.size());
  for (const Binding& binding : executor.bindings) addresses.push_back(binding.address);
  auto work = [card = stream.card, call = executor.call, addresses = std::move(addresses),
               workspace] { return execute(*card, *call, addresses, workspace); };
  const auto lock = lockRuntime();
  const char* name = executor.op->name;
  if (!executor.sizesOutputs()) {
    return enqueue(stream, {name, std::move(work), accessesOf(executor, workspace)});
  }
  synchronize(stream);
  sanitizeOnHost(name, accessesOf(executor, workspace));
  publishShapes(executor, work());
}

enum class Side { kInput, kOutput, kEither };

bool isOn(Side side, Role role) {
  return side == Side::kEither || role == Role::kUpdated ||
         (side == Side::kInput) == (role == Role::kRead);
}

// Tensors are numbered apart from other arguments, and inputs apart from outputs. Nothing that the
// witness does shows whether an absent tensor takes a number, or a list one for each member, so
// every such reading of the index is accepted.
bool hasIndex(const Executor& executor, const Binding& binding, Side side, size_t index) {
  const auto parameters = executor.op->parameters;
  const auto counts = [&](size_t i) {
    return parameters[i].holdsTensors() && isOn(side, parameters[i].role);
  };
  if (!counts(binding.parameter)) return false;
  size_t declared = 0, present = 0, flattened = 0;
  for (size_t i = 0; i < binding.parameter; ++i) declared += counts(i);
  for (const Binding* earlier = executor.bindings.data(); earlier != &binding; ++earlier) {
    flattened += counts(earlier->parameter);
    present += counts(earlier->parameter) && earlier->member == 0 &&
               earlier->parameter != binding.parameter;
  }
  return index == declared || index == flattened || index == present ||
         index == flattened + declared - present;
}

void rebind(Executor* handle, Side side, size_t index, TensorHandle* tensor, void* address) {
  const Executor& executor = Executor::get(handle);
  TensorHandle::get(tensor);
  require(executor.repeatable, kBadArgument, "the executor is not repeatable");
  if (address || tensor->layout.numel() > 0) checkAddress(address);
  if (settings.computes()) {
    require(std::ranges::any_of(executor.bindings,
                                [&](const Binding& binding) {
                                  return binding.descriptor == tensor &&
                                         hasIndex(executor, binding, side, index);
                                }),
            kBadArgument, "this aclTensor is not number ", index, " of those that built the ",
            executor.op->name, " executor");
  }
  tensor->address = address;
}

TensorHandle* member(TensorListHandle* list, size_t index) {
  const auto& items = TensorListHandle::get(list).items;
  require(index < items.size(), kBadArgument, "the list has no member ", index);
  return items[index];
}

}  // namespace

Executor* Executor::make(const Operator& op, std::shared_ptr<const Call> call) {
  Executor* executor = create();
  executor->op = &op;
  executor->call = std::move(call);
  executor->bindings.clear();
  executor->repeatable = false;
  return executor;
}

bool Executor::sizesOutputs() const { return op->parameters.back().role == Role::kSized; }

void Executor::release() {
  call = nullptr;
  destroy();
}

int launch(const Operator& op, void* workspace, uint64_t bytes, Executor* handle,
           Stream* stream_handle) noexcept {
  return reported(op.name, [&] {
    spend(kLaunchCost);
    Executor& executor = Executor::get(handle);
    require(executor.op == &op, kBadArgument, "the executor was made by ", executor.op->name);
    const OwnedExecutor spent(executor.repeatable ? nullptr : &executor);
    mayFail(op.name);
    Stream& stream = currentStream(stream_handle);
    require(bytes >= executor.workspace() && (workspace || bytes == 0), kRefused,
            "the workspace must have ", executor.workspace(), " bytes");
    for (Binding& binding : executor.bindings) {
      if (!binding.descriptor) continue;
      require(binding.descriptor->life() == binding.life, kBadArgument,
              "the aclTensor of argument ", binding.parameter, " was destroyed before the launch");
      binding.address = binding.descriptor->address;
    }
    if (tracing()) traceMembers("\"args\":" + describe(*executor.call));
    if (settings.computes()) submit(executor, workspace, stream);
  });
}

ACL_API int aclSetAclOpExecutorRepeatable(Executor* handle) {
  return api(__func__, [&] {
    Executor& executor = Executor::get(handle);
    const auto& bindings = executor.bindings;
    require(!executor.sizesOutputs(), kNotRepeatable, "the output shapes depend on the data");
    require(std::string_view(executor.op->name) != "aclnnInplaceCopy" ||
                bindings[0].address != bindings[1].address,
            kNotRepeatable, "a copy within one storage cannot be repeated");
    executor.repeatable = true;
  });
}

ACL_API int aclDestroyAclOpExecutor(Executor* executor) {
  return api(__func__, [&] { Executor::get(executor).release(); });
}

ACL_API int aclSetTensorAddr(Executor* executor, size_t index, TensorHandle* tensor,
                             void* address) {
  return api(__func__, [&] { rebind(executor, Side::kEither, index, tensor, address); });
}

ACL_API int aclSetInputTensorAddr(Executor* executor, size_t index, TensorHandle* tensor,
                                  void* address) {
  return api(__func__, [&] { rebind(executor, Side::kInput, index, tensor, address); });
}

ACL_API int aclSetOutputTensorAddr(Executor* executor, size_t index, TensorHandle* tensor,
                                   void* address) {
  return api(__func__, [&] { rebind(executor, Side::kOutput, index, tensor, address); });
}

ACL_API int aclSetDynamicTensorAddr(Executor* executor, size_t index, size_t within,
                                    TensorListHandle* list, void* address) {
  return api(__func__,
             [&] { rebind(executor, Side::kEither, index, member(list, within), address); });
}

ACL_API int aclSetDynamicInputTensorAddr(Executor* executor, size_t index, size_t within,
                                         TensorListHandle* list, void* address) {
  return api(__func__,
             [&] { rebind(executor, Side::kInput, index, member(list, within), address); });
}

ACL_API int aclSetDynamicOutputTensorAddr(Executor* executor, size_t index, size_t within,
                                          TensorListHandle* list, void* address) {
  return api(__func__,
             [&] { rebind(executor, Side::kOutput, index, member(list, within), address); });
}

}  // namespace emulator
