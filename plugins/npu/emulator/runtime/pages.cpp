#include "runtime/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "runtime/memory.h"

namespace emulator {
namespace {

constexpr size_t kLeastTile = 2 << 20, kMostTiles = 256;
constexpr int kLazy = MAP_PRIVATE | MAP_NORESERVE;

bool mapAt(char* start, size_t bytes, int flags, int file = -1) {
  return mmap(start, bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, file, 0) != MAP_FAILED;
}

// Each tile is a private view of one file of poison, whose pages are copied when they are written.
bool tile(char* pages, size_t bytes, int file) {
  const size_t size = (bytes / kMostTiles / kLeastTile + 1) * kLeastTile;
  if (ftruncate(file, size) != 0 || !mapAt(pages, size, MAP_SHARED, file)) return false;
  std::memset(pages, kPoison, size);
  for (size_t at = 0; at < bytes; at += size) {
    if (!mapAt(pages + at, std::min(size, bytes - at), kLazy, file)) return false;
  }
  return true;
}

}  // namespace

void* mapPoisoned(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kLazy | MAP_ANONYMOUS, -1, 0);
  require(pages != MAP_FAILED, kOutOfMemory, "the host has no room for ", bytes, " bytes");
  if (!settings.computes()) return pages;
  const int file = memfd_create("poison", MFD_CLOEXEC);
  const bool tiled = tile(static_cast<char*>(pages), bytes, file);
  close(file);
  if (!tiled) munmap(pages, bytes);
  require(tiled, kOutOfMemory, "the host cannot map ", bytes, " bytes");
  return pages;
}

void discard(char* start, size_t bytes) {
  const size_t page = getpagesize(), head = -reinterpret_cast<uintptr_t>(start) % page;
  const size_t whole = (bytes - head) / page * page;
  require(mapAt(start + head, whole, kLazy | MAP_ANONYMOUS), kOutOfMemory, "the host cannot map ",
          whole, " bytes");
  std::memset(start, 0, head);
  std::memset(start + head + whole, 0, bytes - head - whole);
}

}  // namespace emulator
