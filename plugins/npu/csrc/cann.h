// The CANN installation that this process has loaded.
#pragma once

#include <compare>

#include "acl.h"

namespace npu {

struct Release {
  int major;
  int minor;
  auto operator<=>(const Release&) const = default;
};

// Opens the runtime in a lib64 folder.
void load_runtime(const char* folder);

Release cann_release();

acl::Library open_installed_library(const char* name);

// The operator libraries are large, so they wait until a card is used.
void load_operator_libraries();

// For the end of a message: why operator libraries could not be loaded, if any.
const char* load_failures();

// Null where the installation lacks the function.
void* find_operator_function(const char* name);

}  // namespace npu
