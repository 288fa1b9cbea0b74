// Every collective is one round of messages between ranks, in stream order.
#pragma once

#include <optional>
#include <vector>

#include "hccl/communicator.h"
#include "runtime/stream.h"

namespace emulator::hccl {

enum DataType : int32_t {
  kInt8,
  kInt16,
  kInt32,
  kFp16,
  kFp32,
  kInt64,
  kUint64,
  kUint8,
  kUint16,
  kUint32,
  kFp64,
  kBfp16
};
enum ReduceOp : int32_t { kSum, kProd, kMax, kMin };

// Device memory that goes to a rank, or comes from it.
struct Part {
  uint32_t peer;
  const char* address;
  size_t bytes;
};

struct Round {
  // What the ranks must agree on, besides the size of each part.
  std::string terms;
  std::vector<Part> sent, received;
  // Set if the received parts share an address, and are reduced into it.
  std::optional<std::pair<DataType, ReduceOp>> reduction;
};

// Needs the runtime's lock, and may let go of it for a while.
void launch(const char* call, const std::shared_ptr<Member>& member, Stream& stream, Round round,
            std::unique_lock<std::mutex>& lock);

}  // namespace emulator::hccl
