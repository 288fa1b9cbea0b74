// The process groups of torch.distributed.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/process_group.h"
#include "python/bindings.h"

namespace devicehub {

void bind_process_groups(pybind11::module_& module) {
  using namespace distributed;
  using NewGloo =
      std::function<c10::intrusive_ptr<c10d::Backend>(StorePointer, int, int, Milliseconds)>;
  pybind11::class_<ProcessGroup, c10d::Backend, c10::intrusive_ptr<ProcessGroup>> group(
      module, "ProcessGroup");
  // torch writes to the options that it splits with, so they are handed out as a copy.
  const auto copy = [](const GroupOptions& options) {
    return c10::make_intrusive<GroupOptions>(options);
  };
  pybind11::class_<GroupOptions, c10d::Backend::Options, c10::intrusive_ptr<GroupOptions>>(
      group, "Options")
      .def(pybind11::init<std::string, Milliseconds>())
      .def_readwrite("settings", &GroupOptions::settings)
      .def("__deepcopy__",
           [copy](const GroupOptions& options, pybind11::handle) { return copy(options); });
  group
      .def_property_readonly(
          "options",
          [copy](ProcessGroup& self) {
            return copy(static_cast<const GroupOptions&>(*self.getBackendOptions()));
          })
      // torch calls this on the ranks that a new group leaves out.
      .def("perform_nocolor_split", [](ProcessGroup&, pybind11::handle) {})
      .def("communicator_name", &ProcessGroup::communicator_name, pybind11::arg("connect") = true,
           pybind11::call_guard<pybind11::gil_scoped_release>());

  module.def("library_process_group", [](uintptr_t table, StorePointer store, int rank, int size,
                                         const GroupOptions& options) {
    return c10::make_intrusive<ProcessGroup>(through_library(table), store, rank, size, options);
  });
  module.def("staged_process_group", [](NewGloo new_gloo, StorePointer store, int rank, int size,
                                        const GroupOptions& options) {
    const Connect connect = through_host([new_gloo](const Membership& member) {
      return new_gloo(member.store, member.rank, member.size, member.timeout);
    });
    return c10::make_intrusive<ProcessGroup>(connect, store, rank, size, options);
  });
  module.def("shut_down_process_groups", Connections::close_all);
}

}  // namespace devicehub
