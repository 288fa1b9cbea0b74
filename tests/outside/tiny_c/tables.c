/* Memory that faults if the core touches it, and one kernel. */
#include <devicehub/plugin.h>
#include <stdlib.h>
#include <string.h>

static void* flip_tag(const void* address) {
  return (void*)((uintptr_t)address ^ (uintptr_t)1 << 54);
}

static dh_status count(void* context, int32_t* cards) {
  *cards = 1;
  return DH_OK;
}

static dh_status describe(void* context, int32_t card, dh_card_info* info) {
  strcpy(info->name, "Tiny");
  info->total_memory = 1 << 30;
  return DH_OK;
}

static dh_status allocate(void* context, int32_t card, size_t bytes, void** address) {
  void* memory = malloc(bytes);
  *address = flip_tag(memory);
  return memory ? DH_OK : DH_OUT_OF_MEMORY;
}

static void release(void* context, int32_t card, void* address) { free(flip_tag(address)); }

static dh_status copy(void* context, int32_t card, void* to, const void* from, size_t bytes,
                      dh_direction direction, dh_stream stream, int32_t blocking) {
  memmove(direction == DH_TO_HOST ? to : flip_tag(to),
          direction == DH_TO_DEVICE ? from : flip_tag(from), bytes);
  return DH_OK;
}

static const char* message(void* context) { return "it takes only float32"; }

static dh_status prepare_mm(void* context, const dh_kernel* kernel, const dh_call* call,
                            void** plan) {
  *plan = (void*)call;
  return call->outputs[0].tensor->dtype == DH_FLOAT32 ? DH_OK : DH_DECLINED;
}

static float* data(const dh_launch* launch, const dh_tensor* tensor) {
  return (float*)flip_tag(launch->addresses[tensor->slot]) + tensor->offset;
}

static dh_status run_mm(void* context, void* plan, dh_launch* launch) {
  const dh_call* call = plan;
  const dh_tensor *left = call->arguments[0].tensor, *right = call->arguments[1].tensor;
  const int64_t rows = left->sizes[0], inner = left->sizes[1], columns = right->sizes[1];
  const float *a = data(launch, left), *b = data(launch, right);
  float* out = data(launch, call->outputs[0].tensor);
  for (int64_t i = 0; i < rows * columns; ++i) {
    out[i] = 0;
    for (int64_t k = 0; k < inner; ++k)
      out[i] += a[i / columns * inner + k] * b[k * columns + i % columns];
  }
  return DH_OK;
}

static const dh_kernel mm = {sizeof mm, "aten::mm", "self mat2", .prepare = prepare_mm,
                             .run = run_mm};
static const dh_kernel* const all[] = {&mm};

const dh_device_api device = {{sizeof device, DH_ABI_VERSION}, count, describe};
const dh_allocator_api allocator = {
    {sizeof allocator, DH_ABI_VERSION}, .allocate = allocate, .free = release, .copy = copy};
const dh_kernel_api kernels = {{sizeof kernels, DH_ABI_VERSION, NULL, message}, 1, all};
