#include "runtime/abi.h"

#include "runtime/backend.h"

namespace devicehub {
namespace {

template <class Api>
Api read_table(uintptr_t address, const char* hook) {
  const auto* table = reinterpret_cast<const dh_table*>(address);
  TORCH_CHECK(table && table->size >= sizeof(dh_table), hook, " gave a table without its size");
  TORCH_CHECK(table->abi_version == DH_ABI_VERSION, hook, " gave a table of ABI version ",
              table->abi_version, ", and this devicehub has version ", DH_ABI_VERSION,
              "; rebuild the plugin against devicehub.get_include()");
  return read_sized<Api>(table);
}

}  // namespace

dh_device_api read_device_table(uintptr_t address) {
  const auto device = read_table<dh_device_api>(address, "devicehub_device");
  TORCH_CHECK(device.count && device.describe, "devicehub_device must fill in count and describe");
  TORCH_CHECK(!device.stream_create ||
                  (device.stream_synchronize && device.stream_query && device.stream_wait &&
                   device.event_create && device.event_destroy && device.event_record &&
                   device.event_synchronize && device.event_query && device.event_elapsed),
              "devicehub_device must fill in all of the stream and event functions, or none");
  TORCH_CHECK(!device.capture_begin || (device.stream_create && device.capture_end &&
                                        device.graph_launch && device.graph_destroy),
              "devicehub_device must fill in all four graph functions, and have streams, to "
              "capture graphs");
  return device;
}

dh_allocator_api read_allocator_table(uintptr_t address) {
  const auto allocator = read_table<dh_allocator_api>(address, "devicehub_allocator");
  TORCH_CHECK(allocator.allocate && allocator.free && allocator.copy,
              "devicehub_allocator must fill in allocate, free and copy");
  TORCH_CHECK(!allocator.allocate_pinned == !allocator.free_pinned,
              "devicehub_allocator must fill in both allocate_pinned and free_pinned, or neither");
  return allocator;
}

dh_storage_api read_storage_table(uintptr_t address) {
  return read_table<dh_storage_api>(address, "devicehub_storage");
}

dh_kernel_api read_kernel_table(uintptr_t address) {
  return read_table<dh_kernel_api>(address, "devicehub_kernels");
}

}  // namespace devicehub
