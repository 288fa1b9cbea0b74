#pragma once

// Marks what devicehub_npu/library.py looks up.
#define NPU_EXPORT extern "C" __attribute__((visibility("default")))
