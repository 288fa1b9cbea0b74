#include "plans/plan_cache.h"

namespace devicehub {
namespace {

std::atomic<uint64_t> current_epoch = 0;

bool same_words(c10::ArrayRef<uint64_t> a, c10::ArrayRef<uint64_t> b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end());
}

// Threads may lose each other's updates, which is harmless to a hint.
void add_to_recurrence(Operator& op, int change) {
  constexpr int kMostRecurrence = 8;
  op.recurrence.store(
      std::min(op.recurrence.load(std::memory_order_relaxed) + change, kMostRecurrence),
      std::memory_order_relaxed);
}

}  // namespace

PlanCache& PlanCache::of_this_thread() {
  // A pointer takes one lookup; an object with a constructor takes another for its guard.
  constinit thread_local PlanCache* known = nullptr;
  if (PlanCache* cache = known) [[likely]] {
    return *cache;
  }
  thread_local PlanCache cache;
  return *(known = &cache);
}

void PlanCache::invalidate_all() { ++current_epoch; }

uint64_t PlanCache::invalidations() { return current_epoch; }

std::shared_ptr<Plan> PlanCache::find(const Signature& signature) {
  if (epoch_ != current_epoch.load(std::memory_order_relaxed)) [[unlikely]] {
    epoch_ = current_epoch;
    while (!forms_.empty()) erase(forms_.begin());
  }
  const auto found = by_hash_.find(signature.form_hash);
  if (found == by_hash_.end() || !same_words(found->second->words, signature.form)) return nullptr;
  auto& variants = found->second->variants;
  for (auto variant = variants.begin(); variant != variants.end(); ++variant) {
    if (same_words(variant->numbers, signature.numbers)) {
      if (!std::exchange(variant->was_hit, true)) add_to_recurrence(signature.op, 2);
      forms_.splice(forms_.begin(), forms_, found->second);
      std::rotate(variants.begin(), variant, variant + 1);
      return variants.front().plan;
    }
  }
  return nullptr;
}

bool PlanCache::is_worth_keeping(const Signature& signature) {
  const uint64_t hash = hash_words(signature.numbers, signature.form_hash);
  const auto mark = static_cast<uint32_t>(hash >> 32);
  // Two ways, or two colliding signatures of one training step would keep each other out for good.
  auto& marks = sightings_[hash % kSightings];
  if (marks[0] == mark || marks[1] == mark) {
    add_to_recurrence(signature.op, 1);
    return true;
  }
  marks = {mark, marks[0]};
  if (signature.op.recurrence.load(std::memory_order_relaxed) <= 0 ||
      by_hash_.count(signature.form_hash))
    return false;
  add_to_recurrence(signature.op, -1);
  return true;
}

void PlanCache::insert(const Signature& signature, std::shared_ptr<Plan> plan) {
  auto found = by_hash_.find(signature.form_hash);
  if (found != by_hash_.end() && !same_words(found->second->words, signature.form)) {
    erase(found->second);
    found = by_hash_.end();
  }
  if (found == by_hash_.end()) {
    forms_.push_front({signature.form_hash, {signature.form.begin(), signature.form.end()}});
    found = by_hash_.emplace(signature.form_hash, forms_.begin()).first;
  }
  auto& variants = found->second->variants;
  variants.insert(variants.begin(),
                  {{signature.numbers.begin(), signature.numbers.end()}, std::move(plan)});
  if (variants.size() > kMostVariants) {
    variants.pop_back();
  } else {
    ++plan_count_;
    long_words_ += found->second->long_words();
  }
  while (plan_count_ > kMostPlans) erase(std::prev(forms_.end()));
  for (auto form = forms_.end(); long_words_ > kMostWordsInLongOnes;) {
    if ((--form)->long_words()) form = erase(form);
  }
}

auto PlanCache::erase(std::list<Form>::iterator form) -> std::list<Form>::iterator {
  plan_count_ -= form->variants.size();
  long_words_ -= form->variants.size() * form->long_words();
  by_hash_.erase(form->hash);
  return forms_.erase(form);
}

}  // namespace devicehub
