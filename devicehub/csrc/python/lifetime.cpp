#include "python/lifetime.h"

#include <pybind11/pybind11.h>

#include "dispatch/autocast.h"
#include "dispatch/registration.h"
#include "python/python_plugin.h"
#include "runtime/autograd_threads.h"
#include "runtime/graph.h"
#include "runtime/host_wait.h"
#include "runtime/torch_interfaces.h"
#include "runtime/watch.h"
#include "tensors/copy.h"
#include "tensors/storage.h"

namespace devicehub {
namespace {

template <class Api>
Api read_table(uintptr_t address, const char* hook) {
  const auto* table = reinterpret_cast<const dh_table*>(address);
  TORCH_CHECK(table && table->size >= sizeof(dh_table), hook, " gave a table without its size");
  TORCH_CHECK(table->abi_version == DH_ABI_VERSION, hook, " gave a table of ABI version ",
              table->abi_version, ", and this devicehub has version ", DH_ABI_VERSION,
              "; rebuild the plugin against devicehub.get_include()");
  return read_sized<Api>(table);
}

void check_complete(const dh_device_api& device, const dh_allocator_api& allocator) {
  TORCH_CHECK(device.count && device.describe, "devicehub_device must fill in count and describe");
  TORCH_CHECK(!device.stream_create ||
                  (device.stream_synchronize && device.stream_query && device.stream_wait &&
                   device.event_create && device.event_destroy && device.event_record &&
                   device.event_synchronize && device.event_query && device.event_elapsed),
              "devicehub_device must fill in all of the stream and event functions, or none");
  TORCH_CHECK(!device.capture_begin || (device.stream_create && device.capture_end &&
                                        device.graph_launch && device.graph_destroy),
              "devicehub_device must fill in all four graph functions, and have streams, to "
              "capture graphs");
  TORCH_CHECK(allocator.allocate && allocator.free && allocator.copy,
              "devicehub_allocator must fill in allocate, free and copy");
  TORCH_CHECK(!allocator.allocate_pinned == !allocator.free_pinned,
              "devicehub_allocator must fill in both allocate_pinned and free_pinned, or neither");
}

void synchronize_started_cards() {
  for (int card = 0; card < kMaxCards; ++card) {
    if (backend.ready[card]) synchronize_card(card);
  }
}

void run_signal_handlers() {
  if (!Py_IsInitialized()) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  ++failure_count();  // so that no other route is tried
  throw pybind11::error_already_set();
}

// After the interpreter has gone, and before any static destructor.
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

void bind_plugin(const PluginTables& tables) {
  backend.name = tables.name;
  backend.device = read_table<dh_device_api>(tables.device, "devicehub_device");
  backend.allocator = read_table<dh_allocator_api>(tables.allocator, "devicehub_allocator");
  backend.storage = tables.storage ? read_table<dh_storage_api>(tables.storage, "devicehub_storage")
                                   : dh_storage_api{};
  backend.cpu_kernels = tables.cpu_kernels;
  check_complete(backend.device, backend.allocator);
  TORCH_CHECK(!backend.cpu_kernels || backend.allocator.host_addressable,
              "TorchCpuKernels needs an allocator whose memory is host_addressable");
  forget_kernels();
  for (uintptr_t address : tables.kernels) {
    add_kernels(read_table<dh_kernel_api>(address, "devicehub_kernels"), tables.disabled);
  }
  for (const std::string& name : tables.decomposed) add_decomposed_operator(name);
}

void install() {
  // A Python plugin's waits are its own: it can see signals, and may start its work only then.
  if (!is_python(backend.device.table)) check_signals = run_signal_handlers;
  install_runtime();
  install_tensor_operators();
  install_copy_operators();
  install_operators();
  install_autocast();
  install_graphs();
  install_profiler();
  add_missing_autograd_threads();
  Py_AtExit(shut_down);
}

void prepare_for_exit() {
  const WithoutGil unlocked;
  backend.exiting = true;
  settle_autograd_threads();
  // After Ctrl-C the user wants the program gone, not its work finished.
  if (!wait_interrupted) synchronize_started_cards();
}

}  // namespace devicehub
