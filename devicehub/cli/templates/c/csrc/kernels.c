/* `prepare` sees a call without its addresses, and makes a plan or declines. `run` gets the plan
 * and the addresses. With no flags, all tensors are contiguous, and pointwise inputs have the
 * output's shape and dtype. */
#include <devicehub/plugin.h>

static const char* message(void* context) { return "it takes only float32"; }

/* The call outlives its plan, so it can be the plan. */
static dh_status prepare(void* context, const dh_kernel* kernel, const dh_call* call, void** plan) {
  *plan = (void*)call;
  return call->outputs[0].tensor->dtype == DH_FLOAT32 ? DH_OK : DH_DECLINED;
}

static float* elements(const dh_launch* launch, dh_value value) {
  return (float*)launch->addresses[value.tensor->slot] + value.tensor->offset;
}

static int64_t element_count(dh_value value) {
  int64_t count = 1;
  for (int32_t dim = 0; dim < value.tensor->rank; ++dim) count *= value.tensor->sizes[dim];
  return count;
}

static dh_status add(void* context, void* plan, dh_launch* launch) {
  const dh_call* call = plan;
  const float *a = elements(launch, call->arguments[0]), *b = elements(launch, call->arguments[1]);
  const dh_value number = call->arguments[2];
  const float alpha = number.kind == DH_REAL ? number.real : number.integer;
  float* out = elements(launch, call->outputs[0]);
  for (int64_t i = 0, n = element_count(call->outputs[0]); i < n; ++i) out[i] = a[i] + alpha * b[i];
  return DH_OK;
}

static dh_status relu(void* context, void* plan, dh_launch* launch) {
  const dh_call* call = plan;
  const float* a = elements(launch, call->arguments[0]);
  float* out = elements(launch, call->outputs[0]);
  for (int64_t i = 0, n = element_count(call->outputs[0]); i < n; ++i) out[i] = a[i] < 0 ? 0 : a[i];
  return DH_OK;
}

static dh_status mm(void* context, void* plan, dh_launch* launch) {
  const dh_call* call = plan;
  const float *a = elements(launch, call->arguments[0]), *b = elements(launch, call->arguments[1]);
  const int64_t* sizes = call->outputs[0].tensor->sizes;
  const int64_t rows = sizes[0], columns = sizes[1], inner = call->arguments[0].tensor->sizes[1];
  float* out = elements(launch, call->outputs[0]);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      double sum = 0;
      for (int64_t k = 0; k < inner; ++k) sum += a[row * inner + k] * b[k * columns + column];
      out[row * columns + column] = sum;
    }
  }
  return DH_OK;
}

static const dh_kernel* const kernels[] = {
    &(dh_kernel){sizeof(dh_kernel), "aten::add.Tensor", "self other alpha", .prepare = prepare,
                 .run = add},
    &(dh_kernel){sizeof(dh_kernel), "aten::relu", "self", .prepare = prepare, .run = relu},
    &(dh_kernel){sizeof(dh_kernel), "aten::mm", "self mat2", .prepare = prepare, .run = mm},
};

const dh_kernel_api mydevice_kernel_api = {
    .table = {sizeof(dh_kernel_api), DH_ABI_VERSION, .message = message},
    .count = sizeof kernels / sizeof *kernels,
    .kernels = kernels,
};
