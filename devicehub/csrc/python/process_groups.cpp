// The process groups of torch.distributed.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/process_group.h"
#include "python/bindings.h"

namespace devicehub {

void bind_process_groups(pybind11::module_& module) {
  using namespace distributed;
  using NewGloo =
      std::function<c10::intrusive_ptr<c10d::Backend>(StorePointer, int, int, Milliseconds)>;
  module.def("library_process_group", [](std::string name, uintptr_t table, StorePointer store,
                                         int rank, int size, Milliseconds timeout) {
    return new_process_group(name, through_library(table), store, rank, size, timeout);
  });
  module.def("staged_process_group", [](std::string name, NewGloo new_gloo, StorePointer store,
                                        int rank, int size, Milliseconds timeout) {
    const Connect connect = through_host([new_gloo](const Membership& member) {
      return new_gloo(member.store, member.rank, member.size, member.timeout);
    });
    return new_process_group(name, connect, store, rank, size, timeout);
  });
  module.def("shut_down_process_groups", shut_down_process_groups);
}

}  // namespace devicehub
