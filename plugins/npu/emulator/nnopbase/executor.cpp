// Phase two.
#include "nnopbase/executor.h"

#include <algorithm>
#include <atomic>

#include "nnopbase/cache.h"
#include "runtime/memory.h"
#include "runtime/options.h"
#include "runtime/sanitizer.h"

namespace emulator {
namespace {

std::atomic<int64_t> launch_count = 0;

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
    return enqueue(stream, {.name = name,
                            .work = std::move(work),
                            .accesses = accessesOf(executor, workspace),
                            .is_kernel = true,
                            .tensors = executor.bindings.size()});
  }
  synchronize(stream);
  sanitizeOnHost(name, accessesOf(executor, workspace));
  publishShapes(executor, work());
}

}  // namespace

Executor* Executor::make(const Operator& op, std::shared_ptr<const Call> call) {
  Executor* executor = create();
  executor->op = &op;
  executor->call = std::move(call);
  executor->bindings.clear();
  executor->repeatable = executor->runs_once = executor->from_cache = false;
  executor->deterministic = isDeterministic();
  executor->key = 0;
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
    const bool generated = op.limits.isGenerated();
    for (Binding& binding : executor.bindings) {
      if (!binding.descriptor) continue;
      require(binding.descriptor->life() == binding.life, kBadArgument,
              "the aclTensor of argument ", binding.parameter, " was destroyed before the launch");
      if (!generated) binding.address = binding.descriptor->address;
    }
    const bool rebuilds = executor.repeatable && !executor.key;
    if (rebuilds) spend(kRebuildCost);
    if (tracing()) {
      traceMembers(text("\"args\":", describe(*executor.call),
                        executor.deterministic ? ",\"deterministic\":true" : "",
                        rebuilds ? ",\"rebuilt\":true" : ""));
    }
    launch_count.fetch_add(1, std::memory_order_relaxed);
    if (settings.computes()) submit(executor, workspace, stream);
    if (!executor.repeatable) keepUnderOwnKey(executor);
  });
}

// Not CANN's.
ACL_API int64_t devicehubEmulatorLaunches() { return launch_count; }

ACL_API int aclDestroyAclOpExecutor(Executor* executor) {
  return api(__func__, [&] { Executor::get(executor).release(); });
}

}  // namespace emulator
