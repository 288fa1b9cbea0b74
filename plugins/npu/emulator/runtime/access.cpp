#include "runtime/access.h"

#include <algorithm>
#include <cstdint>
#include <span>

namespace emulator {
namespace {

struct Region {
  uintptr_t start;
  size_t bytes;
  std::span<const Step> steps;

  uintptr_t end() const { return start + bytes; }
  size_t widestStride() const { return steps.empty() ? 0 : steps.back().stride; }
};

Region regionOf(const Access& access) {
  return {reinterpret_cast<uintptr_t>(access.address), access.bytes, access.steps};
}

// Cuts the coarser view into its rows, and tries only those that reach into the other's range.
bool overlap(Region a, Region b) {
  if (a.end() <= b.start || b.end() <= a.start) return false;
  if (a.widestStride() < b.widestStride()) std::swap(a, b);
  if (a.steps.empty()) return true;
  const auto [count, stride] = a.steps.back();
  Region row{a.start, a.bytes - (count - 1) * stride, a.steps.first(a.steps.size() - 1)};
  for (size_t i = b.start < row.end() ? 0 : (b.start - row.end()) / stride + 1; i < count; ++i) {
    row.start = a.start + i * stride;
    if (row.start >= b.end()) break;
    if (overlap(row, b)) return true;
  }
  return false;
}

}  // namespace

Access Access::ofView(const void* address, size_t item, std::vector<Step> axes, bool writes) {
  Access access{address, item, writes};
  std::ranges::sort(axes, {}, &Step::stride);
  for (const Step& axis : axes) {
    if (axis.count == 1) continue;
    if (axis.stride > access.bytes || !access.steps.empty()) access.steps.push_back(axis);
    access.bytes += (axis.count - 1) * axis.stride;
  }
  return access;
}

bool conflict(const Access& a, const Access& b) {
  return (a.writes || b.writes) && a.bytes > 0 && b.bytes > 0 && overlap(regionOf(a), regionOf(b));
}

}  // namespace emulator
