// A graph capture in progress: the streams that take part in it, and what it has gathered.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBase.h>

#include <unordered_map>

#include "runtime/streams.h"

namespace devicehub {

// A graph reads a generator's state from device memory, which each replay first brings up to date.
struct GraphGenerator {
  at::Generator generator;
  uint64_t id;             // in the states that are saved during the capture
  uint64_t increment = 0;  // since the replay began
  at::TensorBase seed;     // undefined until a kernel draws
  at::TensorBase offset;
};

// Rises whenever a storage's data moves to another address.
inline std::atomic<uint64_t> storage_moves = 0;

struct Capture {
  // The one that this thread has begun, or that one of its current streams takes part in.
  static Capture* of_this_thread();
  static void set_begun(std::weak_ptr<Capture> capture);

  GraphGenerator& entry_for(const at::Generator& generator);
  // Advances the generator within the graph. The second result is what this call adds to `offset`.
  std::pair<const GraphGenerator&, uint64_t> draw(const std::optional<at::Generator>& generator,
                                                  int card, uint64_t increment);

  // Notes that the graph reads or writes the tensor, and keeps one from before the capture alive.
  void use(const at::TensorBase& tensor);
  // Fixes the addresses of the storages in use, at the end of the capture.
  void close();
  // Whether one of them has since moved, or changed its format.
  bool is_stale();

  struct Use {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::Storage kept;
    const void* address = nullptr;
    int format = 0;
  };

  uint64_t pool;
  bool hidden;  // whoever made it sees to its tensors' lives and addresses
  bool open = true;
  std::vector<GraphGenerator> generators;
  std::vector<c10::Storage> host_memory;  // that the graph's copies read or write
  std::unordered_map<const c10::StorageImpl*, Use> uses;
  uint64_t moves_seen = 0;
};

}  // namespace devicehub
