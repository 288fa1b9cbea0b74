// HCCL's communicators and status codes.
#pragma once

#include <atomic>

#include "hccl/gloo.h"
#include "runtime/device.h"
#include "runtime/handle.h"

namespace emulator::hccl {

constexpr Status kBadParameter{1}, kNull{2}, kInternalError{4}, kNotSupported{5}, kTimeout{9},
    kRuntimeError{15}, kRemoteError{21};

// As `api`, with the runtime's status codes turned into HCCL's.
template <class Body>
int hcclApi(const char* call, Body body) noexcept {
  const Status status = api(call, body);
  if (status <= kRemoteError) return status;
  if (status == kNullPointer) return kNull;
  if (status == kBadArgument) return kBadParameter;
  return status == kInternal ? kInternalError : kRuntimeError;
}

// Queued work keeps this alive after its communicator has been destroyed.
struct Member {
  std::shared_ptr<Wire> wire;
  Device* card;
  uint32_t rank, size;
  std::chrono::milliseconds timeout;
  std::string name;
  bool among_threads = false;  // the other ranks are in this process

  bool in_use = false;  // under the runtime's lock
  std::atomic<bool> destroyed = false;
  // The first failure. Its text is written before its code, and never again.
  std::string failure;
  std::atomic<Status> failure_code = kSuccess;
};

struct Communicator : Handle<Communicator> {
  static constexpr const char* kName = "communicator";
  std::shared_ptr<Member> member;
};

}  // namespace emulator::hccl
