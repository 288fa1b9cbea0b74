// Graph capture. All of this needs the runtime's lock.
#pragma once

#include <map>

#include "runtime/stream.h"

namespace emulator {

// For each stream of a capture, how many of its tasks come before a point.
using CapturePoint = std::map<const Stream*, size_t>;

void capture(Stream& stream, Task task);
CapturePoint capturePoint(const Stream& stream);
// The stream waits for a point of a capture, and so becomes part of it.
void joinCapture(Stream& stream, const std::shared_ptr<Graph>& graph, const CapturePoint& point);

// Each of these spoils the capture that it is illegal in.
void requireNotCapturing(Stream& stream);
void requireBlockingAllowed();

}  // namespace emulator
