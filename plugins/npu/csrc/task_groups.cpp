// Task groups, their updates and external events, for torch.npu. The core knows nothing of them.
// Each export returns null, or why it failed.
#include "device.h"
#include "errors.h"

namespace npu {
namespace {

template <class Body>
const char* failure_of(int32_t card, Body&& body) {
  return on_card(card, body) == DH_OK ? nullptr : message();
}

void write_word(void* word, uint64_t value, acl::Stream stream) {
  check(runtime->aclrtValueWrite(word, value, 0, stream), "aclrtValueWrite");
}

}  // namespace

NPU_EXPORT const char* devicehub_npu_begin_group(int32_t card, acl::Stream stream) {
  return failure_of(card, [&] {
    check(runtime->aclmdlRICaptureTaskGrpBegin(stream), "aclmdlRICaptureTaskGrpBegin");
  });
}

NPU_EXPORT const char* devicehub_npu_end_group(int32_t card, acl::Stream stream,
                                               acl::TaskGroup* group) {
  return failure_of(card, [&] {
    check(runtime->aclmdlRICaptureTaskGrpEnd(stream, group), "aclmdlRICaptureTaskGrpEnd");
  });
}

NPU_EXPORT const char* devicehub_npu_begin_update(int32_t card, acl::Stream stream,
                                                  acl::TaskGroup group) {
  return failure_of(card, [&] {
    check(runtime->aclmdlRICaptureTaskUpdateBegin(stream, group), "aclmdlRICaptureTaskUpdateBegin");
    updating_stream = stream;
  });
}

NPU_EXPORT const char* devicehub_npu_end_update(int32_t card, acl::Stream stream) {
  return failure_of(card, [&] {
    if (stream == updating_stream) updating_stream = nullptr;
    check(runtime->aclmdlRICaptureTaskUpdateEnd(stream), "aclmdlRICaptureTaskUpdateEnd");
  });
}

// As in torch_npu, an external event is a word of device memory, since a card has few of CANN's
// own. It is never freed: nothing tells when the last graph or stream is done with it.
NPU_EXPORT const char* devicehub_npu_create_external_event(int32_t card, acl::Stream, void** word) {
  return failure_of(card, [&] {
    const uint64_t clear = 0;
    check(runtime->aclrtMallocAlign32(word, sizeof clear, acl::AllocationPolicy::kNormalOnly),
          "aclrtMallocAlign32");
    check(runtime->aclrtMemcpy(*word, sizeof clear, &clear, sizeof clear,
                               acl::CopyKind::kHostToDevice),
          "aclrtMemcpy");
  });
}

NPU_EXPORT const char* devicehub_npu_record_external_event(int32_t card, acl::Stream stream,
                                                           void* word) {
  return failure_of(card, [&] { write_word(word, 1, stream); });
}

NPU_EXPORT const char* devicehub_npu_wait_for_external_event(int32_t card, acl::Stream stream,
                                                             void* word) {
  return failure_of(card, [&] {
    check(runtime->aclrtValueWait(word, 1, acl::kWaitUntilEqual, stream), "aclrtValueWait");
    write_word(word, 0, stream);
  });
}

}  // namespace npu
