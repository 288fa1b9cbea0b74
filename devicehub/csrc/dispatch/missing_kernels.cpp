#include "dispatch/missing_kernels.h"

#include <chrono>

#include "calls/shape_inference.h"
#include "runtime/streams.h"

namespace devicehub {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<bool> measuring = false;
thread_local bool timing = false;
std::mutex& mutex = *new std::mutex;
auto& measured = *new std::map<std::string, MissingKernel>;

// One kernel serves all variants; but `uniform` and the like exist only as wrappers of `uniform_`.
const Operator& wanted_for(const Operator& op) {
  if (op.served_by) return *op.served_by;
  const bool has_own =
      op.functional && op.functional->handle.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  return has_own ? *op.functional : op;
}

bool shapes_unknown(const Call& call) {
  const Operator& wanted = wanted_for(call.op);
  if (!wanted.is_out() && !wanted.destinations.empty()) return false;
  try {
    return !infer_results(call);
  } catch (const c10::Error&) {
    return false;  // a call that the core doubts reaches no kernel
  }
}

uint64_t calls(const Operator& op, Route route) { return op.counts[static_cast<int>(route)]; }

}  // namespace

struct MissingKernelTimer::Running {
  const Operator& op;
  Stream stream;
  std::string call;
  std::string reason;
  bool shapes_unknown;
  uint64_t decomposed = calls(op, Route::kDecomposed);
  uint64_t fallback = calls(op, Route::kFallback);
  int exceptions = std::uncaught_exceptions();
  Clock::time_point start = Clock::now();
};

MissingKernelTimer::MissingKernelTimer(const Call& call, const std::string& reason) {
  // No kernel can take a sparse call, and nothing runs during a capture.
  if (!measuring.load(std::memory_order_relaxed) || timing || call.op.sparse) return;
  const Stream stream = Stream::current(call.card);
  if (stream.capture()) return;
  stream.synchronize();
  running_ = new Running{call.op, stream, call.describe(), reason, shapes_unknown(call)};
  timing = true;
}

MissingKernelTimer::~MissingKernelTimer() noexcept(false) {
  if (!running_) return;
  const std::unique_ptr<Running> run(running_);
  timing = false;
  if (std::uncaught_exceptions() > run->exceptions) return;
  run->stream.synchronize();
  const double seconds = std::chrono::duration<double>(Clock::now() - run->start).count();

  const std::lock_guard lock(mutex);
  MissingKernel& missing = measured[wanted_for(run->op).name];
  missing.seconds += seconds;
  if (calls(run->op, Route::kFallback) > run->fallback) {
    ++missing.fallback;
  } else if (calls(run->op, Route::kDecomposed) > run->decomposed) {
    ++missing.decomposed;
  } else {
    return;  // an abandoned decomposition; its fallback follows
  }
  missing.shapes_unknown |= run->shapes_unknown;
  if (seconds > missing.longest) {
    missing.longest = seconds;
    missing.longest_call = std::move(run->call);
    missing.reason = std::move(run->reason);
  }
}

void start_measuring_missing_kernels() {
  const std::lock_guard lock(mutex);
  TORCH_CHECK(!measuring.exchange(true), "Missing kernels are already being measured.");
  measured.clear();
}

std::map<std::string, MissingKernel> stop_measuring_missing_kernels() {
  const std::lock_guard lock(mutex);
  measuring = false;
  std::erase_if(measured, [](const auto& entry) { return entry.second.longest_call.empty(); });
  return measured;
}

}  // namespace devicehub
