#include "runtime/host_wait.h"

#include <unistd.h>

#include <chrono>
#include <thread>

#include "runtime/backend.h"

namespace devicehub {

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
    // Naps grow with the wait, so that they lengthen it by half a percent at most.
    const Clock::duration nap = std::min<Clock::duration>((now - start) / 200, 20ms);
    nap < 5us ? std::this_thread::yield() : std::this_thread::sleep_for(nap);
  }
  wait_interrupted = false;
}

}  // namespace devicehub
