// Work captured once and launched many times, in memory that nothing else is given meanwhile.
#pragma once

#include "runtime/capture.h"
#include "runtime/streams.h"

namespace devicehub {

// The storages that a graph reads and writes in its pool. They can give their memory up to other
// graphs of that pool, and take the same addresses again.
class PoolMemory {
 public:
  explicit PoolMemory(const std::vector<at::Tensor>& tensors);
  void give_up();
  // False if some of it is in use.
  bool take_again();

 private:
  struct Member {
    c10::Storage storage;
    Stream stream;
    uint64_t pool;
    char* address;
    size_t bytes;
    std::optional<dh_packing> packing;
  };
  std::vector<Member> members_;
};

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  ~Graph();

  // On the current stream. Graphs given one pool share memory; 0 asks for a new pool.
  void begin(uint64_t pool);
  void end();
  void replay();
  void reset();
  uint64_t pool() const;

  static uint64_t new_pool();

 private:
  std::shared_ptr<Capture> capture_;
  Stream origin_{};
  bool capturing_ = false;
  dh_graph handle_ = nullptr;
  std::vector<Stream> replayed_on_;
};

// Notes that the graph reads or writes the tensor, and keeps one from before the capture alive.
void note_use(Capture& capture, const at::TensorBase& tensor);

// Advances the generator within the graph. The second result is what this call adds to `offset`.
std::pair<const GraphGenerator&, uint64_t> draw_in_graph(
    Capture& capture, const std::optional<at::Generator>& generator, int card, uint64_t increment);

}  // namespace devicehub
