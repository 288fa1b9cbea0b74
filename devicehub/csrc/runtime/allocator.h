// The caching allocator for device memory. A block belongs to the stream it was allocated on, and
// is reused there at once; after record_stream, only once the other streams are done with it.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "runtime/streams.h"

namespace devicehub {

c10::DeviceAllocator* device_allocator();

// On the card's current stream.
c10::DataPtr allocate(int card, size_t bytes);

// Makes a CPU kernel's result device memory without a copy, and counts it in the statistics.
c10::DataPtr adopt(int card, c10::DataPtr host, size_t bytes);

void record_stream(const c10::DataPtr& memory, Stream stream);

// Orders the current stream after those that were recorded, for reusing the memory in place.
void wait_for_other_streams(const c10::DataPtr& memory);

// A format lives with the memory it describes, so it follows every swap and resize of a storage.
const dh_packing* packing_of(const c10::DataPtr& memory);
void set_packing(const c10::DataPtr& memory, const dh_packing& packing);

// Whether two storages have this memory: it was exported, or is what an export was made into.
bool is_shared_by_address(const c10::DataPtr& memory);
void mark_exported(const c10::DataPtr& memory);

bool is_from_file(const c10::DataPtr& memory);
void mark_from_file(const c10::DataPtr& memory);

// A graph's pool serves only captures, and keeps its memory for as long as a graph holds it.
bool is_in_graph_pool(const c10::DataPtr& memory);
void retain_pool(int card, uint64_t pool);
void release_pool(int card, uint64_t pool);

struct MemoryInfo {
  uint64_t free;
  uint64_t total;
};
MemoryInfo memory_info(int card);

void set_memory_limit(int card, uint64_t bytes);

}  // namespace devicehub
