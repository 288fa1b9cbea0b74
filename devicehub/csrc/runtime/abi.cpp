#include "runtime/abi.h"

#include <c10/core/ScalarType.h>

#include <cstring>

namespace devicehub {
namespace {

constexpr bool same(dh_dtype ours, c10::ScalarType torchs) {
  return static_cast<int>(ours) == static_cast<int>(torchs);
}

// The core casts between the two, and built plugins hold these numbers.
static_assert(same(DH_UINT8, c10::kByte) && same(DH_INT8, c10::kChar) &&
                  same(DH_INT16, c10::kShort) && same(DH_INT32, c10::kInt) &&
                  same(DH_INT64, c10::kLong) && same(DH_FLOAT16, c10::kHalf) &&
                  same(DH_FLOAT32, c10::kFloat) && same(DH_FLOAT64, c10::kDouble) &&
                  same(DH_COMPLEX32, c10::kComplexHalf) && same(DH_COMPLEX64, c10::kComplexFloat) &&
                  same(DH_COMPLEX128, c10::kComplexDouble) && same(DH_BOOL, c10::kBool) &&
                  same(DH_BFLOAT16, c10::kBFloat16) && same(DH_UINT16, c10::kUInt16) &&
                  same(DH_UINT32, c10::kUInt32) && same(DH_UINT64, c10::kUInt64),
              "This torch numbers its dtypes otherwise than plugin.h.");

// For a struct that starts with its own size. Members that the plugin does not know stay zero.
template <class Struct, class Member>
Struct read_sized(const void* address, Member Struct::* last_required, const char* hook) {
  Struct copy{};
  const size_t least =
      reinterpret_cast<char*>(&(copy.*last_required) + 1) - reinterpret_cast<char*>(&copy);
  const size_t size = address ? *static_cast<const size_t*>(address) : 0;
  TORCH_CHECK(size >= least && size % alignof(Struct) == 0, hook, " gave a struct whose size is ",
              size, ", and its required members take ", least,
              " bytes; set the size to its sizeof");
  std::memcpy(&copy, address, std::min(size, sizeof copy));
  return copy;
}

template <class Api, class Member>
Api read_table(uintptr_t address, Member Api::* last_required, const char* hook) {
  const auto* table = reinterpret_cast<const dh_table*>(address);
  // The version comes first, since another may have other members.
  const uint32_t version = read_sized(table, &dh_table::message, hook).abi_version;
  const uint32_t major = version & 0xffff, minor = version >> 16;
  TORCH_CHECK(major == DH_ABI_MAJOR && minor <= DH_ABI_MINOR, hook, " gave a table of ABI version ",
              major, ".", minor, ", and this devicehub has version ", DH_ABI_MAJOR, ".",
              DH_ABI_MINOR, "; ", major < DH_ABI_MAJOR ? "" : "upgrade devicehub, or ",
              "rebuild the plugin against devicehub.get_include()");
  return read_sized(table, last_required, hook);
}

}  // namespace

dh_device_api read_device_table(uintptr_t address) {
  const auto device = read_table(address, &dh_device_api::describe, "devicehub_device");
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
  TORCH_CHECK(!device.priority_range == !device.stream_create_with_priority &&
                  !device.event_create_shared == !device.event_open_shared &&
                  (device.stream_create || !(device.priority_range || device.event_create_shared)),
              "devicehub_device must fill in both functions, and have streams, for priorities and "
              "for shared events");
  return device;
}

dh_allocator_api read_allocator_table(uintptr_t address) {
  const auto allocator = read_table(address, &dh_allocator_api::copy, "devicehub_allocator");
  TORCH_CHECK(allocator.allocate && allocator.free && allocator.copy,
              "devicehub_allocator must fill in allocate, free and copy");
  TORCH_CHECK(!allocator.allocate_pinned == !allocator.free_pinned,
              "devicehub_allocator must fill in both allocate_pinned and free_pinned, or neither");
  TORCH_CHECK(
      !allocator.share == !allocator.open_shared && !allocator.share == !allocator.close_shared,
      "devicehub_allocator must fill in all of share, open_shared and close_shared, or none");
  return allocator;
}

dh_storage_api read_storage_table(uintptr_t address) {
  return read_table(address, &dh_storage_api::lay_out, "devicehub_storage");
}

dh_kernel_api read_kernel_table(uintptr_t address) {
  return read_table(address, &dh_kernel_api::kernels, "devicehub_kernels");
}

dh_collectives_api read_collectives_table(uintptr_t address) {
  const auto api = read_table(address, &dh_collectives_api::exchange, "devicehub_collectives");
  TORCH_CHECK(api.invite && api.join && api.leave && api.check && api.broadcast && api.all_gather &&
                  api.exchange,
              "devicehub_collectives must fill in invite, join, leave, check, broadcast, "
              "all_gather and exchange");
  return api;
}

dh_kernel read_kernel(const dh_kernel* address) {
  const dh_kernel kernel = read_sized(address, &dh_kernel::run, "devicehub_kernels");
  TORCH_CHECK(kernel.op && kernel.prepare && kernel.run,
              "a dh_kernel lacks its op, prepare or run");
  return kernel;
}

}  // namespace devicehub
