// From the plugin's tables to a working device.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "python/python_plugin.h"
#include "runtime/abi.h"
#include "runtime/host_wait.h"
#include "torch_glue/install.h"
#include "torch_glue/registration.h"

namespace devicehub {
namespace {

void run_signal_handlers() {
  if (!Py_IsInitialized()) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  ++failure_count();  // so that no other route is tried
  throw pybind11::error_already_set();
}

// Raises if anything is amiss, and leaves torch untouched either way.
void bind_plugin(const std::string& name, uintptr_t device, uintptr_t allocator, uintptr_t storage,
                 const std::vector<uintptr_t>& kernels, const std::vector<std::string>& decomposed,
                 const std::vector<std::string>& disabled, bool cpu_kernels, bool typed_buffers) {
  backend.name = name;
  backend.device = read_device_table(device);
  backend.allocator = read_allocator_table(allocator);
  backend.storage = storage ? read_storage_table(storage) : dh_storage_api{};
  backend.cpu_kernels = cpu_kernels;
  backend.typed_buffers = typed_buffers;
  TORCH_CHECK(!cpu_kernels || backend.allocator.host_addressable,
              "TorchCpuKernels needs an allocator whose memory is host_addressable");
  forget_kernels();
  for (uintptr_t address : kernels) add_kernels(read_kernel_table(address), disabled);
  for (const std::string& op : decomposed) add_decomposed_operator(op);
}

// Takes torch's device slot for the bound plugin.
void install(py::object find_decomposition) {
  use_python_decompositions(std::move(find_decomposition));
  // A Python plugin's waits are its own: it can see signals, and may start its work only then.
  if (!is_python(backend.device.table)) check_signals = run_signal_handlers;
  install_device_interfaces();
  install_tensor_operators();
  install_sparse();
  install_operators();
  install_attention();
  install_autocast();
  install_profiler();
  add_missing_autograd_threads();
  shut_down_at_exit();
}

}  // namespace

void bind_activation(py::module_& module) {
  module.def("device_table", device_table);
  module.def("allocator_table", allocator_table);
  module.def("storage_table", storage_table);
  module.def("kernel_table", kernel_table);
  module.def("bind", bind_plugin);
  module.def("install", install);
  module.def("add_cuda_dtypes", add_cuda_dtypes);
}

}  // namespace devicehub
