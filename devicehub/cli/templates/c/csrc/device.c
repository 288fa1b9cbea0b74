/* One card and its memory. Call your driver in place of malloc and memcpy. */
#include <devicehub/plugin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint64_t kMemory = (uint64_t)4 << 30;

static dh_status count(void* context, int32_t* cards) {
  *cards = 1;
  return DH_OK;
}

static dh_status describe(void* context, int32_t card, dh_card_info* info) {
  snprintf(info->name, sizeof info->name, "mydevice");
  info->total_memory = kMemory;
  return DH_OK;
}

/* An address need not be one that the host can read: the core only adds offsets to it. */
static dh_status allocate(void* context, int32_t card, size_t bytes, void** address) {
  *address = bytes <= kMemory ? malloc(bytes) : NULL;
  return *address ? DH_OK : DH_OUT_OF_MEMORY;
}

static void release(void* context, int32_t card, void* address) { free(address); }

static dh_status copy(void* context, int32_t card, void* to, const void* from, size_t bytes,
                      dh_direction direction, dh_stream stream, int32_t blocking) {
  memcpy(to, from, bytes);
  return DH_OK;
}

const dh_device_api mydevice_device_api = {
    .table = {sizeof(dh_device_api), DH_ABI_VERSION},
    .count = count,
    .describe = describe,
};

const dh_allocator_api mydevice_allocator_api = {
    .table = {sizeof(dh_allocator_api), DH_ABI_VERSION},
    .allocate = allocate,
    .free = release,
    .copy = copy,
};
