// Copy-on-write: two storages have one block until either is written.
#pragma once

#include <c10/core/Storage.h>

#include "runtime/allocator.h"

namespace devicehub {

// A copy that is put off where nothing can write the memory unnoticed, and made at once elsewhere.
c10::Storage lazy_clone(const c10::Storage& storage);

// To be called before a storage is written, or its address is given away.
void materialize(const c10::Storage& storage);

}  // namespace devicehub
