#include "runtime/backend.h"

#include <Python.h>
#include <pthread.h>

#include <mutex>

namespace devicehub {

// Never destroyed: tensors may be freed after static destructors have run.
Backend& backend = *new Backend;

namespace {

void mark_forked() {
  backend.forked = true;
  for (auto& ready : backend.ready) ready = false;
}

}  // namespace

WithoutGil::WithoutGil()
    : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}

WithoutGil::~WithoutGil() {
  if (state_) PyEval_RestoreThread(static_cast<PyThreadState*>(state_));
}

uint64_t& failure_count() {
  thread_local uint64_t count = 0;
  return count;
}

std::string message_of(const dh_table& table) {
  const char* message = table.message ? table.message(table.context) : nullptr;
  return message && *message ? message : "the plugin gave no reason";
}

void fail(dh_status status, const dh_table& table, const std::string& action) {
  ++failure_count();
  const std::string text = c10::str(backend.name, ": ", action, " failed: ", message_of(table));
  TORCH_CHECK_WITH(OutOfMemoryError, status != DH_OUT_OF_MEMORY, text);
  const bool may_be_late =
      backend.asynchronous() && any_card_started() && !backend.blocking_launches;
  throw c10::AcceleratorError(
      {__func__, __FILE__, __LINE__}, status,
      may_be_late ? text +
                        "\nWork runs after its call has returned, so an earlier call may be the "
                        "cause. To find it, first call devicehub.plugin.block_launches()."
                  : text);
}

bool is_device_failure(const c10::Error& error) {
  return dynamic_cast<const c10::AcceleratorError*>(&error) ||
         dynamic_cast<const c10::OutOfMemoryError*>(&error);
}

void name_call(c10::Error& error, const std::string& call) {
  if (std::string_view(error.what_without_backtrace()).find(call) == std::string_view::npos)
    error.add_context("in " + call);
}

int card_count() {
  static std::atomic<int> known = -1;
  if (known < 0) {
    int32_t count = 0;
    check(backend.device.count(backend.device.table.context, &count), backend.device.table,
          "counting cards");
    count = std::min(count, kMaxCards);
    // Until a card starts, a program may still change which cards are visible.
    if (!any_card_started()) return count;
    known = count;
  }
  return known;
}

void check_card(int card) {
  const int count = card_count();
  TORCH_CHECK(card >= 0 && card < count, "There is no ", backend.name, ":", card,
              ": the plugin has ", count, " card(s). Use an index below torch.", backend.name,
              ".device_count().");
}

dh_card_info describe(int card) {
  check_card(card);
  dh_card_info info{.size = sizeof info};
  check(backend.device.describe(backend.device.table.context, card, &info), backend.device.table,
        "describing a card");
  return info;
}

bool any_card_started() {
  return std::any_of(backend.ready.begin(), backend.ready.end(),
                     [](const auto& ready) { return ready.load(); });
}

void start_card(int card) {
  TORCH_CHECK(!backend.forked, "Cannot use ", backend.name,
              " in a process forked after the device had started. Use the 'spawn' start method, "
              "as in DataLoader(multiprocessing_context='spawn').");
  check_card(card);
  static std::mutex mutex;
  WithoutGil unlocked;
  std::lock_guard lock(mutex);
  if (backend.ready[card]) return;
  // Plain host memory survives a fork; nothing else does.
  if (!any_card_started() && (!backend.cpu_kernels || backend.asynchronous())) {
    pthread_atfork(nullptr, nullptr, mark_forked);
  }
  if (backend.device.start) {
    check(backend.device.start(backend.device.table.context, card), backend.device.table,
          "starting a card");
  }
  backend.ready[card] = true;
}

}  // namespace devicehub
