// Copies of a plugin's structs, in this core's size. Each function raises if it cannot use one.
#pragma once

#include <devicehub/collectives.h>

namespace devicehub {

dh_device_api read_device_table(uintptr_t address);
dh_allocator_api read_allocator_table(uintptr_t address);
dh_storage_api read_storage_table(uintptr_t address);
dh_kernel_api read_kernel_table(uintptr_t address);
dh_collectives_api read_collectives_table(uintptr_t address);
dh_kernel read_kernel(const dh_kernel* address);

}  // namespace devicehub
