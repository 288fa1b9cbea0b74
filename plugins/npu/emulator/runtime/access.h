// The bytes that a task reads or writes.
#pragma once

#include <cstddef>
#include <vector>

namespace emulator {

// One axis of a view, in bytes.
struct Step {
  size_t count, stride;
};

struct Access {
  const void* address;
  // From the first byte to the last, gaps included.
  size_t bytes;
  bool writes;
  // The axes that leave gaps, by ascending stride.
  std::vector<Step> steps;

  static Access ofView(const void* address, size_t item, std::vector<Step> axes, bool writes);
};

// Whether some byte is in both, and one of them writes.
bool conflict(const Access& a, const Access& b);

}  // namespace emulator
