// The plans of one thread, so that no lock is needed and a plan never runs twice at once.
#pragma once

#include <list>

#include "calls/signature.h"
#include "plans/plan.h"

namespace devicehub {

class PlanCache {
 public:
  static PlanCache& of_this_thread();

  // Makes every thread drop its plans, for when a setting that kernels read has changed.
  static void invalidate_all();
  static uint64_t invalidations();

  std::shared_ptr<Plan> find(const Signature& signature);

  // True from a signature's second sighting, so that one that never comes back costs no useful plan
  // its place. True from the first while the operator's new shapes do come back, as when each layer
  // of a model meets a new length.
  bool is_worth_keeping(const Signature& signature);

  void insert(const Signature& signature, std::shared_ptr<Plan> plan);

  size_t size() const { return plan_count_; }

 private:
  static constexpr size_t kMostPlans = 8192;
  // A plan's memory follows the length of its signature, and lists of tensors make long ones. Those
  // have a budget in words, within which they push out only each other.
  static constexpr size_t kLongSignature = 256, kMostWordsInLongOnes = 200'000;
  // Of one form with different numbers; numbers that keep changing only push out each other.
  static constexpr size_t kMostVariants = 16;
  static constexpr size_t kSightings = 1 << 15;

  struct Variant {
    std::vector<uint64_t> numbers;
    std::shared_ptr<Plan> plan;
    bool was_hit = false;
  };
  struct Form {
    uint64_t hash;
    std::vector<uint64_t> words;
    std::vector<Variant> variants;  // most recently used first
    size_t long_words() const { return words.size() < kLongSignature ? 0 : words.size(); }
  };

  std::list<Form>::iterator erase(std::list<Form>::iterator form);

  std::list<Form> forms_;  // most recently used first
  ska::flat_hash_map<uint64_t, std::list<Form>::iterator> by_hash_;
  std::vector<std::array<uint32_t, 2>> sightings_{kSightings};
  size_t plan_count_ = 0;
  size_t long_words_ = 0;
  uint64_t epoch_ = 0;
};

}  // namespace devicehub
