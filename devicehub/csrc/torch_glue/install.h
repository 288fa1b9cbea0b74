// The parts by which the device enters torch, each in the file of its name.
#pragma once

#include <torch/library.h>

namespace devicehub {

// For registrations that last as long as the process.
inline torch::Library& new_library(const std::string& name_space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

void install_device_interfaces();
void install_tensor_operators();
void install_sparse();
void install_attention();  // once the plugin's kernels are installed
void install_autocast();
void install_profiler();

// The engine makes its device threads once, at the first backward. If that came before
// activation, this adds the ones for our cards.
void add_missing_autograd_threads();

// A device thread tidies up after `backward()` has returned, which may take the GIL; that aborts
// the process if the interpreter is finalising by then. This waits until each thread is past it.
void settle_autograd_threads();

}  // namespace devicehub
