// From the plugin's tables to a working device, and on to the interpreter's exit.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace devicehub {

struct PluginTables {
  std::string name;
  uintptr_t device;
  uintptr_t allocator;
  uintptr_t storage;  // or 0
  std::vector<uintptr_t> kernels;
  std::vector<std::string> decomposed;
  std::vector<std::string> disabled;
  bool cpu_kernels;
};

// Raises if anything is amiss, and leaves torch untouched either way.
void bind_plugin(const PluginTables& tables);

// Takes torch's device slot for the bound plugin.
void install();

// Waits for all work while the interpreter is still whole. The device stays usable afterwards,
// for other exit handlers.
void prepare_for_exit();

}  // namespace devicehub
