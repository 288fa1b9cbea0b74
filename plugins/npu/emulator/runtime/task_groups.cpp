#include "runtime/task_groups.h"

#include <utility>

#include "runtime/graph.h"

namespace emulator {
namespace {

// A kernel's place in its graph. An update is work on its own stream that writes there, and a
// replay reads it, so the two need an order like any other writer and reader.
struct Slot {
  const char* name;
  std::function<void()> work;
  std::vector<Access> accesses;  // of the latest update that was queued
};
using Slots = std::vector<std::shared_ptr<Slot>>;

}  // namespace

struct Update {
  Slots slots;
  size_t done = 0;
};

struct TaskGroup : Handle<TaskGroup> {
  static constexpr const char* kName = "task group";
  Device* card;
  Slots slots;
  std::weak_ptr<Update> update;
};

namespace {

Stream& namedStream(Stream* handle) {
  require(handle, kBadArgument, "the stream is null");
  return currentStream(handle);
}

TaskGroups& groupsInCapture(const Stream& stream) {
  require(stream.capture != nullptr, kStreamNotCaptured, "the stream is not being captured");
  return groupsOf(*stream.capture);
}

Stream& streamForUpdate(Stream* handle) {
  Stream& stream = namedStream(handle);
  require(!stream.capture, kStreamCaptured, "a stream that is being captured cannot update tasks");
  return stream;
}

}  // namespace

void TaskGroups::add(const Stream& stream, Task* task) {
  if (open.empty()) return;
  const auto group = open.find(&stream);
  if (group == open.end()) {
    fail(fault = kGroupInterrupted, "another stream of the capture has a task group open");
  }
  if (!task || !task->is_kernel) fail(fault = kWrongKindOfTask, "a task group holds only kernels");
  const auto slot = std::make_shared<Slot>(Slot{task->name, task->work, task->accesses});
  group->second->slots.push_back(slot);
  task->work = [slot] { slot->work(); };
  task->bind = [slot](const Stream&, Task& replayed) {
    replayed.accesses = slot->accesses;
    replayed.accesses.push_back({slot.get(), 1, false});
    return true;
  };
}

void TaskGroups::destroy() {
  for (TaskGroup* group : std::exchange(all, {})) {
    group->slots.clear();
    group->update.reset();
    group->destroy();
  }
}

Task asUpdate(Stream& stream, Task task) {
  Update& update = *stream.update;
  require(task.is_kernel, kWrongKindOfTask, "only kernels can be launched during an update");
  require(update.done < update.slots.size(), kInternal, "the task group has only ",
          update.slots.size(), " kernels to update");
  const auto slot = update.slots[update.done];
  // CANN wants as many kernels as before, on the same kinds of core, which only this makes sure of.
  require(std::string_view(slot->name) == task.name, kBadArgument, "the emulator cannot update ",
          slot->name, " with another operator");
  ++update.done;
  return {.name = kUpdateName,
          .work = [slot, work = std::move(task.work)] { slot->work = work; },
          .accesses = {{slot.get(), 1, true}},
          .bind =
              [slot, accesses = std::move(task.accesses)](const Stream&, Task&) {
                slot->accesses = accesses;
                return true;
              }};
}

ACL_API int aclmdlRICaptureTaskGrpBegin(Stream* handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = namedStream(handle);
    TaskGroups& groups = groupsInCapture(stream);
    require(!groups.open.contains(&stream) && !stream.update, kGroupState,
            "the stream has begun a task group or an update already");
    groups.add(stream, nullptr);  // CANN pads a group with empty tasks
    TaskGroup* group = groups.all.emplace_back(TaskGroup::create());
    group->card = stream.card;
    groups.open[&stream] = group;
  });
}

ACL_API int aclmdlRICaptureTaskGrpEnd(Stream* handle, TaskGroup** group) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    pointee(group) = nullptr;
    TaskGroups& groups = groupsInCapture(namedStream(handle));
    const auto ended = groups.open.extract(handle);
    require(!ended.empty(), kGroupState, "the stream has begun no task group");
    require(groups.fault == kSuccess, groups.fault, "a task group of this capture refused a task");
    *group = ended.mapped();
  });
}

ACL_API int aclmdlRICaptureTaskUpdateBegin(Stream* handle, TaskGroup* group_handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = streamForUpdate(handle);
    require(group_handle, kBadArgument, "the task group is null");
    TaskGroup& group = TaskGroup::get(group_handle);
    require(group.card == stream.card, kForeignStream, "the task group belongs to another card");
    require(!stream.update, kGroupState, "the stream has begun an update already");
    require(group.update.expired(), kGroupState, "another stream is updating the task group");
    group.update = stream.update = std::make_shared<Update>(Update{group.slots});
  });
}

ACL_API int aclmdlRICaptureTaskUpdateEnd(Stream* handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    const auto update = std::exchange(streamForUpdate(handle).update, nullptr);
    require(update != nullptr, kGroupState, "the stream has begun no update");
    require(update->done == update->slots.size(), kInternal, "only ", update->done, " of the task ",
            "group's ", update->slots.size(), " kernels were updated");
  });
}

}  // namespace emulator
