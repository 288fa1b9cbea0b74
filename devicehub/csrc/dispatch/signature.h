// All that a plan depends on, as words to hash and compare.
#pragma once

#include "dispatch/call.h"

namespace devicehub {

// For each of a call's tensors, the position of the first one on the same storage.
using StorageNumbers = c10::SmallVector<int, 8>;
StorageNumbers number_storages(const Call& call);

struct Signature {
  explicit Signature(const Call& call);

  // Apart, because numbers such as a learning rate may change on every step.
  c10::SmallVector<uint64_t, 96> form;
  c10::SmallVector<uint64_t, 16> numbers;
  uint64_t form_hash = 0;
};

uint64_t hash_words(c10::ArrayRef<uint64_t> words, uint64_t seed);

}  // namespace devicehub
