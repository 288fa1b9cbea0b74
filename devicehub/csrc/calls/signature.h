// All that a plan depends on, as words to hash and compare.
#pragma once

#include "calls/call.h"

namespace devicehub {

struct Signature {
  explicit Signature(const Call& call);

  Operator& op;
  // Apart, because numbers such as a learning rate may change on every step.
  c10::SmallVector<uint64_t, 96> form;
  c10::SmallVector<uint64_t, 16> numbers;
  uint64_t form_hash = 0;
  // False if planning may read values that the words do not hold: those of a mask on the CPU, say.
  bool is_complete = true;
};

// The same words for any values. `storages` numbers their tensors' storages, as in a Call.
bool add_signature(c10::ArrayRef<c10::IValue> values, const int* storages,
                   c10::SmallVectorImpl<uint64_t>& words);

uint64_t hash_words(c10::ArrayRef<uint64_t> words, uint64_t seed);

// A mode for tests, in which every call that finds a kept plan is planned again, and the two are
// compared. They differ if a plan depends on something that its signature does not hold.
inline std::atomic<bool> checking_plans = false;
void require_same_plan(const std::string& op, const std::string& kept, const std::string& fresh);

}  // namespace devicehub
