#include "opapi/transpose.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace emulator {
namespace {

template <class Item>
constexpr int64_t kTileSide = sizeof(Item) == 1 ? 16 : 8;

// Interleaving the two halves of a square log2(side) times transposes it, and compilers turn that
// into vector shuffles.
template <class Item, size_t kSide = kTileSide<Item>>
void transposeTile(Item* to, int64_t to_stride, const Item* from, int64_t from_stride) {
  std::array<Item, kSide * kSide> tile, next;
  for (size_t i = 0; i < kSide; ++i)
    std::memcpy(&tile[i * kSide], from + i * from_stride, kSide * sizeof(Item));
  for (size_t done = 1; done < kSide; done *= 2) {
    for (size_t i = 0; i < tile.size() / 2; ++i) {
      next[2 * i] = tile[i];
      next[2 * i + 1] = tile[tile.size() / 2 + i];
    }
    tile = next;
  }
  for (size_t i = 0; i < kSide; ++i)
    std::memcpy(to + i * to_stride, &tile[i * kSide], kSide * sizeof(Item));
}

template <class Item>
void transposeItems(Matrix target, Matrix source, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = kTileSide<Item>;
  const auto tile = [&](int64_t row, int64_t column) {
    Item* to = reinterpret_cast<Item*>(target.first) + column * target.row_stride + row;
    const Item* from = reinterpret_cast<Item*>(source.first) + row * source.row_stride + column;
    if (row + kSide <= rows && column + kSide <= columns)
      return transposeTile(to, target.row_stride, from, source.row_stride);
    for (int64_t i = 0; i < std::min(kSide, rows - row); ++i) {
      for (int64_t j = 0; j < std::min(kSide, columns - column); ++j)
        to[j * target.row_stride + i] = from[i * source.row_stride + j];
    }
  };
  // Long rows are often a power of two apart, and then few of them fit in the cache at once. So
  // each pass runs along some of them for a while.
  constexpr int64_t kRun = 512;
  const int64_t length = std::max(rows, columns);
  for (int64_t start = 0; start < length; start += kRun) {
    for (int64_t across = 0; across < std::min(rows, columns); across += kSide) {
      for (int64_t along = start; along < std::min(length, start + kRun); along += kSide)
        rows < columns ? tile(across, along) : tile(along, across);
    }
  }
}

}  // namespace

void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns, int64_t item_size) {
  const auto for_size = item_size == 1   ? transposeItems<uint8_t>
                        : item_size == 2 ? transposeItems<uint16_t>
                                         : transposeItems<uint32_t>;
  for_size(to, from, rows, columns);
}

}  // namespace emulator
