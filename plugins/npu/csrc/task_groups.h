#pragma once

#include "acl.h"

namespace npu {

// The stream on which this thread is updating a task group, if any.
inline thread_local acl::Stream updating_stream = nullptr;

}  // namespace npu
