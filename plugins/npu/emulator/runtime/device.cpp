#include "runtime/device.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>
#include <thread>
#include <utility>

#include "runtime/lock.h"
#include "runtime/stream.h"

namespace emulator {
namespace {

constexpr int64_t kCubeCores = 20, kVectorCores = 40, kL2Bytes = 192 << 20;

auto& devices = *new std::array<Device, kMostCards>;
std::mutex runtime_mutex;
std::atomic<bool> initialised = false;
bool forked = false;
thread_local Device* current = nullptr;

// CANN takes ascending ids, and stops at the first that names no card.
std::vector<int> visibleIds() {
  const char* variable = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  std::vector<int> visible(variable ? 0 : settings.cards);
  std::iota(visible.begin(), visible.end(), 0);
  std::istringstream ids(variable ? variable : "");
  for (int id, last = -1; ids >> id && last < id && id < settings.cards; ids.ignore(), last = id) {
    visible.push_back(id);
  }
  return visible;
}

int visibleCards() { return static_cast<int>(visibleIds().size()); }

void requireOwnProcess() {
  require(!forked, kNoContext,
          "this process was forked after its parent had used a card: start it with spawn");
}

Device& currentContext() {
  requireOwnProcess();
  require(current && current->default_stream, kNoContext,
          "this thread has no context: call aclrtSetDevice first");
  return *current;
}

void checkId(int id) {
  require(0 <= id && id < visibleCards(), kBadDevice, "there is no card ", id, ": ", visibleCards(),
          " are visible");
}

void takeLock() {
  if (runtime_mutex.try_lock()) return;
  const auto take = take_contended_lock.load();
  take ? take(runtime_mutex) : runtime_mutex.lock();
}

}  // namespace

std::atomic<void (*)(std::mutex&)> take_contended_lock = nullptr;

std::unique_lock<std::mutex> lockRuntime() {
  // The mutex may have been held by a thread that the child does not have.
  requireOwnProcess();
  takeLock();
  return std::unique_lock(runtime_mutex, std::adopt_lock);
}

void sleepUnlocked(std::chrono::milliseconds time) {
  runtime_mutex.unlock();
  std::this_thread::sleep_for(time);
  takeLock();
}

Device& device(int id) {
  if (id < 0 || id >= kMostCards || devices[id].users == 0) checkId(id);
  return devices[id];
}

int physicalId(int id) {
  checkId(id);
  return visibleIds()[id];
}

bool hasPeer(const Device& card, int physical_id) {
  const std::vector<int> visible = visibleIds();
  const auto found = std::ranges::find(visible, physical_id);
  return found != visible.end() && card.peers[found - visible.begin()];
}

void Device::requireReachable() const {
  require(!lost.load(std::memory_order_relaxed), kCardLost, "injected fault: card ", id,
          " is lost");
}

Device& currentDevice() {
  currentContext().requireReachable();
  return *current;
}

void loseCurrentCard() {
  currentContext().lost = true;
  current->requireReachable();
}

void recoverCards() {
  for (Device& card : devices) card.lost = false;
}

ACL_API int aclInit(const char* /*config*/) {
  return reported(__func__, [] {
    require(settings.problem.empty(), kBadArgument, settings.problem);
    if (tracing()) traceFile();
    armFaultOfSettings();
    mayFail("aclInit");
    require(!initialised.exchange(true), kRepeatedInit, "CANN is already initialised");
  });
}

ACL_API int aclFinalize() {
  return api(__func__, [] { initialised = false; });
}

ACL_API int aclrtGetDeviceCount(uint32_t* count) {
  return api(__func__, [&] { pointee(count) = visibleCards(); });
}

ACL_API int aclrtSetDevice(int32_t id) {
  return api(__func__, [&] {
    require(initialised, kNoContext, "call aclInit first");
    const auto lock = lockRuntime();
    [[maybe_unused]] static const int once =
        pthread_atfork(nullptr, nullptr, [] { forked = true; });
    current = &device(id);
    if (current->users++ > 0) return;
    current->id = id;
    current->default_stream = createStream(*current);
  });
}

ACL_API int aclrtResetDevice(int32_t id) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Device& card = device(id);
    if (card.users == 0 || --card.users > 0) return;
    while (!card.streams.empty()) destroyStream(*card.streams.back());
    card.default_stream = nullptr;
    card.peers.reset();
  });
}

ACL_API int aclrtGetDevice(int32_t* id) {
  // Clients ask this to learn whether the thread has a context, so it leaves no error text.
  if (!current || !current->default_stream) return kNoContext;
  return api(__func__, [&] { pointee(id) = currentContext().id; });
}

ACL_API int aclrtGetCurrentContext(void** context) {
  return api(__func__, [&] { pointee(context) = &currentContext(); });
}

ACL_API int aclrtSetCurrentContext(void* context) {
  return api(__func__, [&] {
    Device* card = static_cast<Device*>(context);
    require(card >= devices.begin() && card < devices.end() && card->default_stream, kNoContext,
            "this is not a live context");
    current = card;
  });
}

ACL_API int aclrtGetPrimaryCtxState(int32_t id, uint32_t* flags, int32_t* active) {
  return api(__func__, [&] {
    if (flags) *flags = 0;
    pointee(active) = device(id).users > 0;
  });
}

ACL_API int aclrtDeviceCanAccessPeer(int32_t* can, int32_t id, int32_t peer) {
  return api(__func__, [&] {
    require(&device(id) != &device(peer), kBadArgument, "a card is not its own peer");
    pointee(can) = 1;
  });
}

ACL_API int aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    require(flags == 0, kBadArgument, "the flags must be 0");
    require(&device(peer) != &currentDevice(), kBadArgument, "a card is not its own peer");
    currentDevice().peers.set(peer);
  });
}

ACL_API const char* aclrtGetSocName() { return "Ascend910B3"; }

ACL_API int aclrtGetDeviceInfo(uint32_t id, int attribute, int64_t* value) {
  return api(__func__, [&] {
    checkId(id);
    const std::pair<int, int64_t> known[] = {{101, kCubeCores},
                                             {102, kCubeCores},
                                             {201, kVectorCores},
                                             {301, settings.memory},
                                             {302, kL2Bytes}};
    for (const auto& [key, answer] : known) {
      if (key != attribute) continue;
      pointee(value) = answer;
      return;
    }
    fail(kUnsupported, "attribute ", attribute, " is not emulated");
  });
}

ACL_API int aclGetDeviceCapability(uint32_t id, int capability, int64_t* value) {
  return api(__func__, [&] {
    checkId(id);
    require(0 <= capability && capability < 3, kBadArgument, "no capability ", capability);
    pointee(value) = std::array{kCubeCores, kVectorCores, kL2Bytes}[capability];
  });
}

struct Utilization {
  int32_t cube, vector, control, memory;  // in percent
  void* reserved;
};

// The cores count as busy for as long as this process has work queued.
ACL_API int aclrtGetDeviceUtilizationRate(int32_t id, Utilization* rates) {
  return api(__func__, [&] {
    require(!pointee(rates).reserved, kBadArgument, "the reserved member must be null");
    const auto lock = lockRuntime();
    const Device& card = device(id);
    const auto has_work = [](const Stream* stream) { return !stream->queue->tasks.empty(); };
    const int32_t busy = std::ranges::any_of(card.streams, has_work) ? 100 : 0;
    *rates = {busy, busy, 0, static_cast<int32_t>(100 * card.allocated / settings.memory)};
  });
}

ACL_API int aclrtDeviceGetUuid(int32_t id, std::array<char, 16>* uuid) {
  return api(__func__, [&] {
    checkId(id);
    pointee(uuid) = {"emulated card"};
    uuid->back() = static_cast<char>(physicalId(id));
  });
}

}  // namespace emulator
