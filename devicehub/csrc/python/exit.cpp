// The device at the interpreter's exit.
#include "python/bindings.h"
#include "runtime/host_wait.h"
#include "runtime/streams.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

void synchronize_started_cards() {
  for (int card = 0; card < kMaxCards; ++card) {
    if (backend.ready[card]) synchronize_card(card);
  }
}

// Waits for all work while the interpreter is still whole. The device stays usable afterwards,
// for other exit handlers.
void prepare_for_exit() {
  const WithoutGil unlocked;
  backend.exiting = true;
  settle_autograd_threads();
  // After Ctrl-C the user wants the program gone, not its work finished.
  if (!wait_interrupted) synchronize_started_cards();
}

void shut_down() {
  backend.exiting = true;
  if (!backend.device.shutdown || !any_card_started() || wait_interrupted) return;
  try {
    synchronize_started_cards();
  } catch (const c10::Error& error) {
    fprintf(stderr, "%s\n", error.what_without_backtrace());
  }
  backend.device.shutdown(backend.device.table.context);
}

}  // namespace

void shut_down_at_exit() { Py_AtExit(shut_down); }

void bind_exit(pybind11::module_& module) { module.def("prepare_for_exit", prepare_for_exit); }

}  // namespace devicehub
