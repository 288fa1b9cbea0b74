#pragma once

#include <cstdint>

#include <atomic>

#include "context.h"
#include "launch_queue.h"

namespace npu {

// The stream on which this thread is updating a task group, if any.
inline thread_local acl::Stream updating_stream = nullptr;

inline std::atomic<bool> determinism_was_asked_for = false;
// Has CANN choose deterministic kernels on the current card, or stop doing so.
void set_determinism(int32_t card, bool wanted);
bool is_deterministic();

template <class Body>
dh_status on_card(int32_t card, Body&& body) noexcept {
  launch_queue.flush();
  return on_card_at_once(card, body);
}

void synchronize(int32_t card, acl::Stream stream);

// As `check`, but declines where the chip or its driver lacks the feature.
inline void check_supported(acl::Status code, const char* call) {
  if (code == acl::kNotSupported) stop_for_cann(DH_DECLINED, code, call);
  check(code, call);
}

// Whether the chip is an Atlas A2 or A3, whose limits the operator tables state. Known once a card
// has started.
bool is_target_chip();

}  // namespace npu
