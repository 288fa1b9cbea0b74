#include "launch_queue.h"

#include <pthread.h>
#include <signal.h>

#include <condition_variable>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "context.h"

namespace npu {
namespace {

using namespace std::chrono_literals;

// A hand-off costs a few tenths of a microsecond, so quicker launches gain too little.
constexpr auto kSlowLaunch = 2us;
constexpr int kLaunchesTimed = 255;
// Waking a thread costs its waker about a launch. So the thread looks for work after each nap, and
// has to be woken only once it has found none for a while.
constexpr auto kNap = 150us;
constexpr int kIdleNaps = 16;
constexpr size_t kWorthNoNap = 32;
constexpr size_t kMostTasks = 1024;

}  // namespace

struct LaunchQueue::State {
  // Held while a batch runs, by the launch thread or by a thread that cannot wait for it.
  std::timed_mutex launching;
  Batch running;

  alignas(64) std::mutex mutex;  // for all the rest
  Batch pending;
  bool asleep = false;
  std::condition_variable alarm;
  int pauses = 0;
  bool started = false;
  Policy policy = Policy::kNever;
  int timed = 0, slow = 0;
  std::map<void*, std::shared_ptr<std::string>> failures;
  std::atomic<bool> has_failed = false;
};

// Never destroyed: the thread outlives the process's static objects.
LaunchQueue::State& LaunchQueue::state_ = *new State;

LaunchQueue::Batch* LaunchQueue::open_batch(std::unique_lock<std::mutex>& lock, int32_t card) {
  lock = std::unique_lock(state_.mutex);
  if (state_.pending.tasks.size() >= kMostTasks) {
    lock.unlock();
    flush_now();
    on_card_at_once(card, [] {});  // a release must not throw
    lock.lock();
  }
  if (!is_queueing()) return nullptr;
  if (std::exchange(state_.asleep, false)) state_.alarm.notify_one();
  return &state_.pending;
}

size_t LaunchQueue::run_batch() {
  Batch& batch = state_.running;
  {
    const std::lock_guard lock(state_.mutex);
    std::swap(batch, state_.pending);
  }
  for (const Task& task : batch.tasks) {
    const auto& [op, card, stream] = task.origin;
    const auto run = [&] { use_card(card), task.run(task, batch.words.data() + task.first_word); };
    if (guarded(run) == DH_OK) continue;
    const std::lock_guard lock(state_.mutex);
    auto& failure = state_.failures[stream];
    if (!failure || failure->empty())
      failure = std::make_shared<std::string>(
          op + (" failed as it was launched: " + std::string(message())));
    state_.has_failed = true;
  }
  const size_t count = batch.tasks.size();
  batch.tasks.clear();
  batch.words.clear();
  return count;
}

void LaunchQueue::flush_now() {
  const std::lock_guard launching(state_.launching);
  run_batch();
}

bool LaunchQueue::try_flush() {
  if (!is_queueing()) return true;
  // By the system clock, since GCC's thread sanitizer cannot see a lock that is timed by another.
  const std::unique_lock launching(state_.launching, std::chrono::system_clock::now() + 20ms);
  if (launching) run_batch();
  return launching.owns_lock();
}

void LaunchQueue::work() {
  for (int naps = 0;; ++naps) {
    size_t count = 0;
    if (const std::unique_lock launching{state_.launching, std::try_to_lock}) count = run_batch();
    if (count) naps = 0;
    if (std::unique_lock lock(state_.mutex); state_.pending.tasks.size() >= kWorthNoNap && count) {
      continue;
    } else if (naps >= kIdleNaps && state_.pending.tasks.empty()) {
      state_.asleep = true;
      state_.alarm.wait(lock, [] { return !state_.asleep; });
      continue;
    }
    std::this_thread::sleep_for(kNap);
  }
}

void LaunchQueue::pause() {
  const std::lock_guard launching(state_.launching);
  for (;; run_batch()) {
    const std::lock_guard lock(state_.mutex);
    if (!state_.pending.tasks.empty()) continue;
    ++state_.pauses;
    is_queueing_ = false;
    return;
  }
}

void LaunchQueue::resume() {
  const std::lock_guard lock(state_.mutex);
  is_queueing_ = --state_.pauses == 0 && state_.started;
}

void LaunchQueue::raise_failure(void* stream_or_event) {
  if (!state_.has_failed) return;
  const std::lock_guard lock(state_.mutex);
  const auto entry = state_.failures.extract(stream_or_event);
  if (entry && !entry.mapped()->empty())
    stop(DH_FAILED, "%s", std::exchange(*entry.mapped(), {}).c_str());
}

void LaunchQueue::note_recording(acl::Event event, acl::Stream stream) {
  if (!state_.has_failed) return;
  const std::lock_guard lock(state_.mutex);
  state_.failures.erase(event);
  if (const auto found = state_.failures.find(stream); stream && found != state_.failures.end())
    state_.failures[event] = found->second;
}

void LaunchQueue::set_policy(Policy policy) {
  const std::lock_guard lock(state_.mutex);
  state_.policy = policy;
  wants_times_ = policy != Policy::kNever && !state_.started && state_.timed < kLaunchesTimed;
}

void LaunchQueue::add_time(std::chrono::nanoseconds launch) {
  const std::lock_guard lock(state_.mutex);
  if (!wants_times()) return;
  state_.slow += launch >= kSlowLaunch;
  const bool wins = state_.slow > kLaunchesTimed / 2 || state_.policy == Policy::kAlways;
  wants_times_ = ++state_.timed < kLaunchesTimed && !wins;
  if (!wins) return;
  // The thread inherits this mask, so that Ctrl-C goes to a thread of the program's.
  sigset_t all, before;
  sigfillset(&all);
  for (int crash : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, crash);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  state_.started = guarded([this] {
                     std::thread thread(&LaunchQueue::work, this);
                     pthread_setname_np(thread.native_handle(), "npu-launch");
                     thread.detach();
                   }) == DH_OK;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  is_queueing_ = state_.started && state_.pauses == 0;
}

NPU_EXPORT void devicehub_npu_set_launch_policy(LaunchQueue::Policy policy) {
  launch_queue.set_policy(policy);
}

}  // namespace npu
