#include "dispatch/routes.h"

namespace devicehub {
namespace {

std::atomic<FallbackPolicy> policy = FallbackPolicy::kWarn;
thread_local std::string reason_on_thread;

std::mutex& policy_mutex = *new std::mutex;
auto& current_report = *new std::shared_ptr<FallbackReport>;
auto& reasons = *new std::unordered_map<const Operator*, std::string>;

}  // namespace

void set_fallback_policy(FallbackPolicy chosen, FallbackReport report) {
  auto replaced = std::make_shared<FallbackReport>(std::move(report));
  std::lock_guard lock(policy_mutex);
  policy = chosen;
  current_report.swap(replaced);
}

FallbackPolicy fallback_policy() { return policy; }

void note_fallback(Operator& op, const std::string& reason) {
  std::shared_ptr<FallbackReport> report;
  {
    std::lock_guard lock(policy_mutex);
    reasons[&op] = reason;
    if (policy == FallbackPolicy::kError ||
        (policy == FallbackPolicy::kWarn && !op.warned.exchange(true))) {
      report = current_report;
    }
  }
  if (report) (*report)(op.name, reason);
  reason_on_thread = reason;
  count_route(op, Route::kFallback);
}

std::string last_fallback_reason(const Operator& op) {
  std::lock_guard lock(policy_mutex);
  const auto found = reasons.find(&op);
  return found == reasons.end() ? "" : found->second;
}

const std::string& last_fallback_reason_on_thread() { return reason_on_thread; }

}  // namespace devicehub
