// CANN's current device belongs to the thread; the core's interface has none.
#pragma once

#include "errors.h"

namespace npu {

constexpr int32_t kMaxCards = 64;

inline acl::Context contexts[kMaxCards];  // null until the card has started
inline thread_local int32_t current_card = -1;

inline void use_card(int32_t card) {
  if (card == current_card) [[likely]] {
    return;
  }
  check(runtime->aclrtSetCurrentContext(contexts[card]), "aclrtSetCurrentContext");
  current_card = card;
}

// For calls that need not follow the launches that are still queued.
template <class Body>
dh_status on_card_at_once(int32_t card, Body&& body) noexcept {
  return guarded([&] {
    use_card(card);
    body();
  });
}

}  // namespace npu
