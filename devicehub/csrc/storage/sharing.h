// Storages that several processes use. A handle is a string of bytes that names one.
#pragma once

#include <c10/core/Storage.h>

#include <string>

namespace devicehub {

// Waits for the work that writes the storage. Its memory is then kept, even if the storage goes,
// until the handle has been opened and no other process uses the memory. Raises
// NotImplementedError if the plugin cannot share memory.
std::string share_storage(const c10::Storage& storage);

// Handles of one storage give one storage.
c10::Storage open_storage(int card, const std::string& handle);

// Frees the memory that was only kept for other processes, if they are done with it.
void collect_shared_memory();

// How many of this process's storages others are using now.
size_t storages_in_use_elsewhere();

}  // namespace devicehub
