// Task groups: kernels of a graph that later launches can replace, one for one.
// All of this needs the runtime's lock.
#pragma once

#include <map>

#include "runtime/stream.h"

namespace emulator {

constexpr Status kGroupState{107033}, kGroupInterrupted{107034}, kWrongKindOfTask{507009};

struct TaskGroup;

// Those of one capture.
struct TaskGroups {
  std::vector<TaskGroup*> all;
  std::map<const Stream*, TaskGroup*> open;
  // After a refused task, no group of the capture can end well.
  Status fault = kSuccess;

  // For all that is captured. An event's recording or wait has no task.
  void add(const Stream& stream, Task* task);
  void destroy();
};

// What a launch becomes on a stream that is updating a group.
Task asUpdate(Stream& stream, Task task);

}  // namespace emulator
