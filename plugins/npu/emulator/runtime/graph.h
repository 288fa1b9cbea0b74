// Graph capture. All of this needs the runtime's lock.
#pragma once

#include "runtime/sanitizer.h"
#include "runtime/task_groups.h"

namespace emulator {

void capture(Stream& stream, Task task);
bool isOpen(const Graph& graph);
TaskGroups& groupsOf(Graph& graph);
// The point of its capture at which the stream records an event.
Clock recordInCapture(Stream& stream);
// The stream waits for a point of a capture, and so becomes part of it.
void joinCapture(Stream& stream, const std::shared_ptr<Graph>& graph, const Clock& point);

// Unlike CUDA's, these refusals leave the capture as it was.
void requireNotCapturing(const Stream& stream);
void requireBlockingAllowed();

}  // namespace emulator
