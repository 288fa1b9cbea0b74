// The torch.distributed backend of every plugin.
#pragma once

#include "distributed/communicator.h"

namespace devicehub::distributed {

// Connects to the other ranks when it is first used, since only then is its card known.
c10::intrusive_ptr<c10d::Backend> new_process_group(std::string name, Connect connect,
                                                    StorePointer store, int rank, int size,
                                                    Milliseconds timeout);

// For the exit of a program that never destroyed its groups.
void shut_down_process_groups();

}  // namespace devicehub::distributed
