// What clients have made and not released, so that a test can see a leak.
#include "nnopbase/executor.h"
#include "runtime/memory.h"

namespace emulator {

struct Event;
struct Model;

struct Census {
  int64_t device_allocations, device_bytes, pinned_allocations, pinned_bytes;
  int64_t descriptors, executors, events, streams, graphs;
};

// Not CANN's.
ACL_API int devicehubEmulatorLive(Census* census) {
  return reported(__func__, [&] {
    const auto lock = lockRuntime();
    const Usage device = usage(true), pinned = usage(false);
    pointee(census) = {
        .device_allocations = device.allocations,
        .device_bytes = device.bytes,
        .pinned_allocations = pinned.allocations,
        .pinned_bytes = pinned.bytes,
        .descriptors = TensorHandle::live() + ScalarHandle::live() + IntArrayHandle::live() +
                       BoolArrayHandle::live() + FloatArrayHandle::live() +
                       TensorListHandle::live() + ScalarListHandle::live(),
        .executors = Executor::live(),
        .events = Handle<Event>::live(),
        .streams = Handle<Stream>::live(),
        .graphs = Handle<Model>::live(),
    };
  });
}

}  // namespace emulator
