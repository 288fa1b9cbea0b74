// Kernels that are Python functions, run on the host as tasks of a stream. Not CANN's.
#include <Python.h>

#include "runtime/graph.h"
#include "runtime/lock.h"
#include "runtime/memory.h"

namespace emulator {
namespace {

// Runs the client's kernel of that number. Returns whether it succeeded, and else writes why not.
using Runner = bool (*)(uint64_t number, char* problem, size_t capacity);

struct Kernel {
  const char* name;
  Runner runner;
  uint64_t number;
  const Device* card;
  // Set only during the launch: later, the sanitizer has moved past the kernel's place.
  const Stream* stream;
};
thread_local const Kernel* running = nullptr;

void run(const Kernel& kernel) {
  if (!mayRunKernel() || !Py_IsInitialized()) return;
  char problem[4096] = "";
  running = &kernel;
  const bool succeeded = kernel.runner(kernel.number, problem, sizeof problem);
  running = nullptr;
  require(succeeded, kKernelFault, problem);
}

// A kernel needs the GIL while its thread holds the runtime's lock, so nobody may wait for the lock
// with the GIL in hand.
void takeWithoutGil(std::mutex& mutex) {
  if (!Py_IsInitialized() || !PyGILState_Check()) return mutex.lock();
  do {
    PyThreadState* thread = PyEval_SaveThread();
    mutex.lock(), mutex.unlock();
    PyEval_RestoreThread(thread);
  } while (!mutex.try_lock());
}

[[gnu::constructor]] void onLoad() { take_contended_lock = takeWithoutGil; }

}  // namespace

// Unless the stream is captured or held, the kernel has run when this returns, but the sanitizer
// does not count that as a wait. The name must last as long as the process.
ACL_API int devicehubEmulatorLaunch(const char* name, Runner runner, uint64_t number,
                                    Stream* handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(handle);
    if (tracing()) traceMembers(text("\"kernel\":", jsonString(name)));
    const auto kernel = std::make_shared<Kernel>(Kernel{name, runner, number, stream.card});
    if (settings.computes()) enqueue(stream, {name, [kernel] { run(*kernel); }, {}, never});
    if (stream.capture) return;
    kernel->stream = &stream;
    stream.queue->runUntil(stream.queue->enqueued);
    kernel->stream = nullptr;
    stream.queue->reportFault();
  });
}

// For a running kernel, whose thread holds the runtime's lock: where the host finds these bytes.
// Null if it may not use them, and the recent error then says why.
ACL_API char* devicehubEmulatorReach(const void* address, size_t bytes, bool writes) {
  try {
    require(running, kBadArgument, "no kernel is running on this thread");
    if (running->stream) {
      sanitize(*running->stream, {.name = running->name, .accesses = {{address, bytes, writes}}});
    }
    return reach(running->name, *running->card, address, bytes);
  } catch (...) {
    report(__func__);
    return nullptr;
  }
}

}  // namespace emulator
