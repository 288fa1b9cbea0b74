// Autocast with CUDA's cast rules.
#pragma once

namespace devicehub {

void install_autocast();

}  // namespace devicehub
