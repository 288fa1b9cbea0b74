// The caching allocator for device memory. A block belongs to the stream it was allocated on, and
// is reused there at once; after record_stream, only once the other streams are done with it.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "runtime/history.h"

namespace devicehub {

c10::DeviceAllocator* device_allocator();

// On the card's current stream.
c10::DataPtr allocate(int card, size_t bytes);

c10::DataPtr allocate_on(Stream stream, size_t bytes);
// The same memory of a graphs' pool again, or null if some of it is in use.
c10::DataPtr allocate_at(Stream stream, uint64_t pool, char* address, size_t bytes);
// In a segment of its own, which goes back to the plugin when it is freed.
c10::DataPtr allocate_alone(Stream stream, size_t bytes);

// Makes a CPU kernel's result device memory without a copy, and counts it in the statistics.
c10::DataPtr adopt(int card, c10::DataPtr host, size_t bytes);

// Gives another process's memory a block, which no statistic counts.
c10::DataPtr adopt_borrowed(int card, c10::DataPtr memory, size_t bytes);

// Null for memory that was made from a bare address.
Block* block_of(const c10::DataPtr& memory);
// The start and size of the plugin's allocation.
std::pair<char*, size_t> segment_of(const Block& block);

// A block is freed with its last reference. torch takes a lazy one for copy-on-write.
c10::DataPtr another_reference(const c10::DataPtr& memory);
c10::DataPtr lazy_reference(const c10::DataPtr& memory);
bool is_lazy(const c10::DataPtr& memory);
inline std::atomic<int> lazy_reference_count = 0;

// Frees a block that was lent to other processes if they are done with it; for null, all such.
inline std::atomic<void (*)(const Block*)> loan_collector = nullptr;

void record_stream(const c10::DataPtr& memory, Stream stream);
// For memory that takes another's place: records every stream that may use that one.
void record_streams_of(const c10::DataPtr& earlier, const c10::DataPtr& memory);

// Orders the current stream after those that were recorded, for reusing the memory in place.
void wait_for_other_streams(const c10::DataPtr& memory);

// A format lives with the memory it describes, so it follows every swap and resize of a storage.
const dh_packing* packing_of(const c10::DataPtr& memory);
void set_packing(const c10::DataPtr& memory, const dh_packing& packing);
// Until then, no operator has to read its tensors' blocks.
inline std::atomic<bool> has_packed = false;

// Whether two storages have this memory: it was exported, or is what an export was made into.
bool is_shared_by_address(const c10::DataPtr& memory);
void mark_exported(const c10::DataPtr& memory);

bool is_from_file(const c10::DataPtr& memory);
void mark_from_file(const c10::DataPtr& memory);

bool is_in_graph_pool(const c10::DataPtr& memory);

// A pool serves only its captures and the threads that use it, and keeps its memory for as long as
// a graph or a MemPool holds it.
void retain_pool(int card, uint64_t pool);
void release_pool(int card, uint64_t pool);
int pool_holders(int card, uint64_t pool);
void configure_pool(int card, uint64_t pool, bool no_split, bool use_on_oom);
void empty_pool(int card, uint64_t pool);

Snapshot take_snapshot(int card, bool with_trace);
void clear_traces();

struct MemoryInfo {
  uint64_t free;
  uint64_t total;
};
MemoryInfo memory_info(int card);

// Told of each failure for lack of memory, before it is raised: the card, the size that was asked
// for, what the process may have, and what is free.
inline std::atomic<void (*)(int, size_t, uint64_t, uint64_t)> out_of_memory_observer = nullptr;

void set_memory_limit(int card, uint64_t bytes);

}  // namespace devicehub
