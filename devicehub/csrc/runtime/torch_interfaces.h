// Presents the runtime to torch: the device guard, the accelerator hooks and the allocators.
#pragma once

namespace devicehub {

void install_runtime();

}  // namespace devicehub
