// Graph capture. All of this needs the runtime's lock.
#pragma once

#include "runtime/sanitizer.h"

namespace emulator {

void capture(Stream& stream, Task task);
Clock capturePoint(const Stream& stream);
// The stream waits for a point of a capture, and so becomes part of it.
void joinCapture(Stream& stream, const std::shared_ptr<Graph>& graph, const Clock& point);

// Each of these spoils the capture that it is illegal in.
void requireNotCapturing(Stream& stream);
void requireBlockingAllowed();

}  // namespace emulator
