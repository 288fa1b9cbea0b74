// Reading a plugin's tables. Each function raises if its table is not one that this core can use.
#pragma once

#include <devicehub/plugin.h>

namespace devicehub {

dh_device_api read_device_table(uintptr_t address);
dh_allocator_api read_allocator_table(uintptr_t address);
dh_storage_api read_storage_table(uintptr_t address);
dh_kernel_api read_kernel_table(uintptr_t address);

}  // namespace devicehub
