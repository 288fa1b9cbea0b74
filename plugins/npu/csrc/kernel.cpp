#include "kernel.h"

#include <atomic>
#include <deque>
#include <memory>

#include "errors.h"

namespace npu {
namespace {

struct Registry {
  std::deque<Kernel> kernels;
  std::deque<dh_kernel> entries;
  std::vector<const dh_kernel*> table;
};

Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

// A released program lends its grown vectors to the next, so planning allocates nothing.
std::atomic<Program*> spare_program{nullptr};

void release(void*, void* plan) {
  auto* program = static_cast<Program*>(plan);
  program->release_descriptors();
  delete spare_program.exchange(program);
}

dh_status prepare(void*, const dh_kernel* entry, const dh_call* call, void** result) {
  return guarded([&] {
    // A kept program starts afresh, to hold no more memory than it needs.
    std::unique_ptr<Program> program(call->reused ? nullptr : spare_program.exchange(nullptr));
    if (!program) program = std::make_unique<Program>();
    const auto& kernel = *static_cast<const Kernel*>(entry->data);
    program->reset(*call, kernel.op);
    Plan plan(kernel, *call, *program);
    kernel.invoke(plan);
    *result = program.release();
  });
}

dh_status run(void*, void* plan, dh_launch* launch) {
  return guarded([&] { static_cast<Program*>(plan)->run(*launch); });
}

}  // namespace

void call_in_schema_order(Plan& plan, const Operator& op, Arg for_none) {
  Arg arguments[kMaxParameters];
  size_t count = 0;
  int next_argument = 0, next_output = 0;
  for (Parameter parameter : op.prototype.parameters) {
    if (is_supplied(parameter)) continue;
    Value value =
        is_output(parameter) ? plan.output(next_output++) : plan.argument(next_argument++);
    arguments[count++] = value.is_none() && !is_descriptor(parameter) ? for_none : value;
  }
  plan.call(op, {arguments, count});
}

void in_schema_order(Plan& plan) { call_in_schema_order(plan, *plan.kernel.aclnn); }

void in_schema_order_or_negative(Plan& plan) { call_in_schema_order(plan, *plan.kernel.aclnn, -1); }

Kernels::Kernels(std::initializer_list<Kernel> kernels) {
  Registry& all = registry();
  for (const Kernel& kernel : kernels) {
    all.table.push_back(
        &all.entries.emplace_back(dh_kernel{.size = sizeof(dh_kernel),
                                            .op = kernel.op,
                                            .arguments = kernel.arguments,
                                            .flags = kernel.flags,
                                            .data = &all.kernels.emplace_back(kernel),
                                            .prepare = prepare,
                                            .run = run,
                                            .release = release}));
  }
}

NPU_EXPORT const dh_kernel_api* devicehub_npu_kernels() {
  static const dh_kernel_api api = {
      .table = {sizeof(dh_kernel_api), DH_ABI_VERSION, nullptr, message},
      .count = registry().table.size(),
      .kernels = registry().table.data(),
  };
  return &api;
}

}  // namespace npu
