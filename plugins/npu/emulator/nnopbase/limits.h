// What an A2 accepts of an operator, and what CANN does with its executor.
#pragma once

#include <array>
#include <initializer_list>

#include "nnopbase/types.h"
#include "runtime/settings.h"

namespace emulator {

struct Call;

// Throws if phase one refuses the call.
using Rule = void (*)(const Call&);
using Condition = bool (*)(const Call&);

// Positions count only the parameters that hold tensors.
struct Limits {
  static constexpr size_t kMostTensors = 32;
  std::array<Dtypes, kMostTensors> dtypes{};
  // What the in-place twin takes first and second, where that is not the same.
  std::array<Dtypes, 2> in_place_dtypes{};
  Dtypes added_in_90 = 0, added_in_91 = 0;
  int least_rank = 0, most_rank = 8;
  uint32_t dense_positions = 0, private_positions = 0;
  Release first_release = kCann85;
  std::array<Rule, 3> rules{};
  bool widens = true;
  int generated_until = 0;
  Dtypes ai_cpu_dtypes = F64 | C128;
  Condition unrepeatable = nullptr;

  Dtypes dtypesAt(int position) const {
    return dtypes[position] & ~(settings.cann < kCann90 ? added_in_90 : 0) &
           ~(settings.cann < kCann91 ? added_in_91 : 0);
  }
  bool isGenerated() const { return settings.cann <= generated_until; }

  // The ranks of the first tensor. The others stop at 8.
  constexpr Limits rank(int least, int most) const {
    return with([=](Limits& l) { l.least_rank = least, l.most_rank = most; });
  }
  // These must be contiguous.
  constexpr Limits dense(std::initializer_list<int> positions) const {
    return with([=](Limits& l) { l.dense_positions = mask(positions); });
  }
  // These may be in a private format.
  constexpr Limits packed(std::initializer_list<int> positions) const {
    return with([=](Limits& l) { l.private_positions = mask(positions); });
  }
  constexpr Limits allPacked() const {
    return with([](Limits& l) { l.private_positions = ~0u; });
  }
  constexpr Limits inPlace(Dtypes updated, Dtypes second = 0) const {
    return with([=](Limits& l) { l.in_place_dtypes = {updated, second}; });
  }
  constexpr Limits since(Release release) const {
    return with([=](Limits& l) { l.first_release = release; });
  }
  // Earlier releases take these dtypes in no position.
  constexpr Limits since(Release release, Dtypes added) const {
    return with([=](Limits& l) { (release == kCann90 ? l.added_in_90 : l.added_in_91) |= added; });
  }
  // Adds a rule to those before it.
  constexpr Limits check(Rule rule) const {
    return with([=](Limits& l) { l.rules.at(l.rule_count_++) = rule; });
  }
  // The kernel sees 16-bit floats as they are. Otherwise it sees float32, as the card's units do.
  constexpr Limits exact() const {
    return with([](Limits& l) { l.widens = false; });
  }
  // Up to this release, CANN generates phase one from the operator's definition. Its executor then
  // rebinds by index, and takes every output for contiguous.
  constexpr Limits generated(Release until = kCann91) const {
    return with([=](Limits& l) { l.generated_until = until; });
  }
  // With one of these as its first tensor's dtype, the call runs on the AI CPU, and does not
  // repeat.
  constexpr Limits aiCpu(Dtypes dtypes) const {
    return with([=](Limits& l) { l.ai_cpu_dtypes = dtypes; });
  }
  // CANN neither repeats nor caches the call: it holds a random task, a memcpy, or a last copy onto
  // the same address.
  constexpr Limits once() const { return aiCpu(~Dtypes{0}); }
  constexpr Limits once(Condition condition) const {
    return with([=](Limits& l) { l.unrepeatable = condition; });
  }

 private:
  size_t rule_count_ = 0;

  template <class Change>
  constexpr Limits with(Change change) const {
    Limits changed = *this;
    change(changed);
    return changed;
  }
  static constexpr uint32_t mask(std::initializer_list<int> positions) {
    uint32_t bits = 0;
    for (const int position : positions) bits |= 1u << position;
    return bits;
  }
};

// The element types of each tensor parameter. The last set also serves all that follow it.
constexpr Limits takes(std::initializer_list<Dtypes> sets) {
  Limits limits;
  for (size_t i = 0; i < Limits::kMostTensors; ++i) {
    limits.dtypes[i] = sets.begin()[i < sets.size() ? i : sets.size() - 1];
  }
  return limits;
}

}  // namespace emulator
