// The wire between the ranks of a communicator: torch's Gloo.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace emulator::hccl {

struct Message {
  uint32_t peer;
  bool sent;
  std::span<char> bytes;
};

class Wire {
 public:
  virtual ~Wire() = default;
  // Returns when all are through. The messages of two ranks match in order, and must agree in size.
  virtual void carry(std::span<const Message> messages, std::chrono::milliseconds timeout) = 0;
};

// These two take the GIL, so the runtime's lock must not be held.
std::string invite();
std::shared_ptr<Wire> join(const std::string& invitation, int rank, int size, int card);

}  // namespace emulator::hccl
