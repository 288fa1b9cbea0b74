// All that the per-operator path keeps per thread, together, so that one lookup finds it.
#pragma once

#include <cstdint>
#include <exception>

#include "runtime/backend.h"

namespace devicehub {

struct Operator;
struct Stream;
enum class Route;

// What the lower layers tell a thread's recording of launches, which is in dispatch/.
class Recorder {
 public:
  virtual void allocated(const void* address, size_t bytes) = 0;
  virtual void copied(void* to, const void* from, size_t bytes, dh_direction direction,
                      Stream stream) = 0;
  virtual void routed(Operator& op, Route route) = 0;

 protected:
  ~Recorder() = default;
};

struct ThreadState {
  int card = 0;
  std::array<uint8_t, kMaxCards> stream{};  // the current one of each card
  // Set while only shapes are worked out: tensors get no memory and kernels do not run.
  bool inferring_shapes = false;
  int worst_route = -1;
  // Rises whenever the host learns of a tensor's values, or a generator advances.
  uint64_t observations = 0;
  Recorder* recorder = nullptr;
  std::array<uint64_t, kMaxCards> pool{};  // the MemPool that is in use on each card, or 0
};

inline constinit thread_local ThreadState thread_state;

// Ends shape inference that asks for a tensor's values.
struct ShapeDependsOnData : std::exception {};

}  // namespace devicehub
