// What phase one hands to phase two.
#pragma once

#include <memory>

#include "nnopbase/operator.h"

namespace emulator {

// One tensor of a call, in argument order.
struct Binding {
  // Null in an executor that an announced key found, which knows only addresses.
  TensorHandle* descriptor;
  uint64_t life;
  void* address;
  uint16_t parameter, member;
};

struct LaunchRecords;

struct Executor : Handle<Executor> {
  static constexpr const char* kName = "aclOpExecutor";
  const Operator* op;
  // Null where nothing will read it: with null kernels and no trace.
  std::shared_ptr<const Call> call;
  std::vector<Binding> bindings;
  bool repeatable;
  bool runs_once;  // CANN refuses to repeat it, and does not cache it
  bool from_cache;
  bool deterministic;  // the system option, as phase one found it
  // Of its launch record. With none, each launch builds the kernel's arguments anew.
  uint64_t key;
  std::shared_ptr<LaunchRecords> records;  // of the thread that ran phase one

  static Executor* make(const Operator& op, std::shared_ptr<const Call> call);
  uint64_t workspace() const { return call ? call->workspace : 0; }
  bool sizesOutputs() const;
  void release();
};

struct ReleaseExecutor {
  void operator()(Executor* executor) const { executor->release(); }
};
using OwnedExecutor = std::unique_ptr<Executor, ReleaseExecutor>;

// Thrown by a rule where CANN's phase one succeeds without making an executor.
struct NoExecutor {};

void checkAddress(const void* address, uintptr_t alignment = 32);

// A JSON array of the call's arguments.
std::string describe(const Call& call);

}  // namespace emulator
