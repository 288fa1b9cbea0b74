// The active plugin's tables, and the life of its cards from lazy start to exit.
#pragma once

#include <c10/core/Device.h>
#include <devicehub/plugin.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>

namespace devicehub {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
constexpr int kMaxCards = 64;

inline c10::Device device_of(int card) {
  return {kDeviceType, static_cast<c10::DeviceIndex>(card)};
}

struct Backend {
  std::string name;
  dh_device_api device{};
  dh_allocator_api allocator{};
  dh_storage_api storage{};
  bool cpu_kernels = false;  // torch's CPU kernels are the plugin's own
  bool has_kernels = false;  // or decompositions, other than those
  // Each storage is one allocation of its exact size, and the plugin's runtime keeps a buffer for
  // as long as queued work needs it.
  bool typed_buffers = false;
  std::atomic<bool> blocking_launches = false;

  std::array<std::atomic<bool>, kMaxCards> ready{};  // started, and usable in this process
  std::atomic<bool> forked = false;                  // from a process that had started a card
  std::atomic<bool> exiting = false;

  bool asynchronous() const { return device.stream_create != nullptr; }
  // Whether it is safe to hand things back to the plugin. If not, the process's end reclaims them.
  bool may_release() const { return !forked && !exiting; }
};

extern Backend& backend;

std::string message_of(const dh_table& table);

[[noreturn]] void fail(dh_status status, const dh_table& table, const std::string& action);

inline void check(dh_status status, const dh_table& table, const char* action) {
  if (status != DH_OK) [[unlikely]] {
    fail(status, table, action);
  }
}

bool is_device_failure(const c10::Error& error);
void name_call(c10::Error& error, const std::string& call);

// Adds `describe()`, the call in progress, to a failure of the device or a lack of memory.
template <class Body, class Describe>
decltype(auto) naming_failures(Body&& body, Describe&& describe) {
  try {
    return body();
  } catch (c10::Error& error) {
    if (is_device_failure(error)) name_call(error, describe());
    throw;
  }
}

// Failures of the device seen by this thread, to tell them from errors in a call's arguments.
uint64_t& failure_count();

int card_count();
void check_card(int card);
dh_card_info describe(int card);

void start_card(int card);
inline void ensure_started(int card) {
  if (static_cast<unsigned>(card) >= kMaxCards ||
      !backend.ready[card].load(std::memory_order_acquire)) [[unlikely]] {
    start_card(card);
  }
}
bool any_card_started();

// For calling into the plugin under a lock: a Python plugin takes the GIL inside it, so a thread
// must not wait for that lock while it holds the GIL.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();

 private:
  void* state_;
};

}  // namespace devicehub
