// Work captured once and launched many times, in memory that nothing else is given meanwhile.
#pragma once

#include "runtime/capture.h"

namespace devicehub {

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

// Makes it torch.accelerator.Graph too, where torch has that.
void install_graphs();

}  // namespace devicehub
