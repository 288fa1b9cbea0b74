// A graph capture in progress, and what it has gathered. Graphs are in storage/graph.h.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBase.h>

#include <unordered_map>

namespace devicehub {

// A graph reads a generator's state from device memory, which each replay first brings up to date.
struct GraphGenerator {
  at::Generator generator;  // a twin that keeps the state, whichever its original is given later
  uint64_t id;              // in the states that are saved during the capture
  uint64_t increment = 0;   // since the replay began
  at::TensorBase seed;      // undefined until a kernel draws
  at::TensorBase offset;
};

// Rises whenever a storage's data moves to another address.
inline std::atomic<uint64_t> storage_moves = 0;

struct Capture {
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
