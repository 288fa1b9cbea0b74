#include "runtime/host_wait.h"

#include <unistd.h>

#include <chrono>
#include <thread>

#include "runtime/backend.h"

namespace devicehub {
namespace {

std::atomic<std::exception_ptr*> unreported = nullptr;

}  // namespace

void raise_at_next_wait(std::exception_ptr failure) {
  delete unreported.exchange(new std::exception_ptr(std::move(failure)));
}

void after_host_wait() {
  if (const auto check = host_wait_check.load(std::memory_order_relaxed)) check();
  if (!unreported.load(std::memory_order_relaxed)) return;
  if (const std::unique_ptr<std::exception_ptr> failure{unreported.exchange(nullptr)}) {
    ++failure_count();
    std::rethrow_exception(*failure);
  }
}

void report_sync(const char* what) {
  const std::string text = c10::str("called a synchronizing ", backend.name, " operation: ", what);
  if (sync_debug_mode == 2) {
    ++failure_count();  // so that no other route is tried
    TORCH_CHECK(false, text);
  }
  TORCH_WARN(text);
}

void poll_until(c10::function_ref<bool()> done) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  thread_local const bool gets_signals = gettid() == getpid();
  if (!gets_signals || !check_signals) return;
  const WithoutGil unlocked;
  const auto start = Clock::now();
  for (auto checked = start; !done();) {
    const auto now = Clock::now();
    if (now - checked > 20ms) {
      wait_interrupted = true;
      check_signals();
      checked = now;
    }
    // Naps grow with the wait, so that they lengthen it by half a percent at most. But the system
    // lets none be shorter than about 60 us, so the first millisecond only yields.
    const Clock::duration nap = std::min<Clock::duration>((now - start) / 200, 20ms);
    nap < 5us ? std::this_thread::yield() : std::this_thread::sleep_for(nap);
  }
  wait_interrupted = false;
}

}  // namespace devicehub
