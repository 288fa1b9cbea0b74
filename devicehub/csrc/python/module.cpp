// devicehub._bridge: what the Python half of the core calls. Its types are in _bridge.pyi.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "dispatch/missing_kernels.h"
#include "dispatch/routes.h"
#include "plans/plan_cache.h"
#include "python/bindings.h"
#include "python/convert.h"
#include "python/python_plugin.h"
#include "runtime/copy_bytes.h"
#include "runtime/generator.h"
#include "storage/formats.h"
#include "storage/graph.h"
#include "storage/tensors.h"
#include "torch_glue/registration.h"

namespace devicehub {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

void bind_cards(py::module_& module) {
  module.def("card_count", card_count);
  module.def("current_card", [] { return thread_state.card; });
  module.def("describe", [](int card) {
    const dh_card_info info = describe(card);
    return py::make_tuple(std::string(info.name), info.total_memory);
  });
  module.def("properties", [](int card) {
    check_card(card);
    const auto& api = backend.device;
    dh_card_properties found{.size = sizeof found};
    if (api.properties)
      check(api.properties(api.table.context, card, &found), api.table, "describing a card");
    py::dict numbers;
    for (int i = 0; i < std::min(found.count, DH_MAX_PROPERTIES); ++i)
      numbers[found.names[i]] = found.values[i];
    return py::make_tuple(py::bytes(reinterpret_cast<char*>(found.uuid), sizeof found.uuid),
                          numbers);
  });
  module.def("set_missing_dtypes", [](const std::vector<py::object>& dtypes) {
    missing_dtypes.reset();
    for (const py::object& dtype : dtypes) missing_dtypes.set(dtype_from(dtype));
  });
  module.def("is_missing", [](py::handle dtype) { return missing_dtypes.test(dtype_from(dtype)); });
  module.def("start", [] { resolve_card(-1); });
  module.def("started", any_card_started);
  module.def("forked", [] { return backend.forked.load(); });
  module.def("block_launches", [](bool blocking) { backend.blocking_launches = blocking; });
  module.def("default_generator", [](int card) {
    check_card(card);
    return default_generator(card);
  });
  // Counting the cards would load the driver, in programs that only ever seed.
  module.def("seed_all", [](uint64_t seed) {
    for (int card = 0; card < kMaxCards; ++card) {
      at::Generator generator = default_generator(card);
      const std::lock_guard lock(generator.mutex());
      generator.set_current_seed(seed);
    }
  });
}

void bind_streams(py::module_& module) {
  module.def("stream_handle", [](c10::Stream stream) {
    return reinterpret_cast<uintptr_t>(Stream::from(stream).exposed_handle());
  });
  module.def("stream_with_handle", [](int card, uintptr_t handle, bool external) {
    const bool may_be_new = external && backend.asynchronous() && !is_python(backend.device.table);
    return Stream::with_handle(card, reinterpret_cast<dh_stream>(handle), may_be_new).index;
  });
  module.def("stream_priority", [](c10::Stream stream) { return Stream::from(stream).priority(); });
  module.def("priority_range", priority_range);
  // `event` is the event_id of a recorded torch.Event.
  module.def("share_event", [](uintptr_t event, std::optional<std::string> key) {
    return py::bytes(reinterpret_cast<Event*>(event)->share(std::move(key)));
  });
  module.def("sync_debug_mode", [] { return sync_debug_mode.load(); });
  module.def("set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });
}

void bind_routes(py::module_& module) {
  module.def("set_fallback_policy", [](const std::string& policy, FallbackReport report) {
    set_fallback_policy(policy == "error"  ? FallbackPolicy::kError
                        : policy == "warn" ? FallbackPolicy::kWarn
                                           : FallbackPolicy::kAllow,
                        std::move(report));
  });
  module.def("route_totals", [] {
    std::map<std::string, std::pair<std::array<uint64_t, 3>, std::string>> totals;
    for (const Operator* op : known_operators()) {
      for (size_t route = 0; route < op->counts.size(); ++route) {
        if (const uint64_t count = op->counts[route]) totals[op->name].first[route] += count;
      }
      if (op->counts[static_cast<int>(Route::kFallback)])
        totals[op->name].second = last_fallback_reason(*op);
    }
    return totals;
  });
  module.def("take_worst_route", []() -> std::optional<std::pair<int, std::string>> {
    const int route = std::exchange(thread_state.worst_route, -1);
    if (route < 0) return std::nullopt;
    return std::pair(
        route, route == static_cast<int>(Route::kFallback) ? last_fallback_reason_on_thread() : "");
  });
  module.def("start_measuring_missing_kernels", start_measuring_missing_kernels);
  module.def("stop_measuring_missing_kernels", [] {
    py::list all;
    for (const auto& [op, each] : stop_measuring_missing_kernels()) {
      all.append(py::make_tuple(op, each.seconds, each.decomposed, each.fallback, each.longest_call,
                                each.reason, each.shapes_unknown));
    }
    return all;
  });
  module.def("downloaded_bytes", [] { return downloaded_bytes.load(); });
  module.def("forget_plans", PlanCache::invalidate_all);
  module.def("plans_forgotten", PlanCache::invalidations);
  module.def("check_plans", [](bool checking) { checking_plans = checking; });
  module.def("served_operators", served_operators);
  module.def("plan_count", [] { return PlanCache::of_this_thread().size(); });
}

void bind_lowering(py::module_& module) {
  py::register_exception<ShapeDependsOnData>(module, "ShapeDependsOnData", PyExc_RuntimeError);
  module.def("shapes_only", [] { return thread_state.inferring_shapes; });
  module.def("set_shapes_only",
             [](bool only) { return std::exchange(thread_state.inferring_shapes, only); });
  module.def("operator_traits", [](const std::string& name) {
    const Operator& op = operator_named(name).resolved();
    return std::tuple(op.functional ? op.functional->name : "", op.pointwise, op.composite,
                      !op.written.empty());
  });
}

void bind_graphs(py::module_& module) {
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("begin", &Graph::begin)
      .def("end", &Graph::end)
      .def("replay", &Graph::replay, ReleaseGil())
      .def("reset", &Graph::reset)
      .def("pool", &Graph::pool);
  py::class_<PoolMemory>(module, "PoolMemory")
      .def(py::init<const std::vector<at::Tensor>&>())
      .def("give_up", &PoolMemory::give_up)
      .def("take_again", &PoolMemory::take_again, ReleaseGil());
  module.def("is_in_graph_pool", [](const at::Tensor& tensor) {
    return is_in_graph_pool(tensor.storage().data_ptr());
  });
  module.def("capture_stream",
             [](bool hidden) { return hidden ? kHiddenCaptureStream : kCaptureStream; });
  module.def("wait_for_other_streams", [](const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) wait_for_other_streams(tensor.storage().data_ptr());
  });
  module.def("new_graph_pool", Graph::new_pool);
  module.def("can_capture", [] { return backend.device.capture_begin != nullptr; });
  module.def("thread_is_capturing", [] { return capture_of_this_thread() != nullptr; });
  module.def("capturing", [] { return Stream::current(thread_state.card).capture() != nullptr; });
}

void bind_formats(py::module_& module) {
  module.def("packing", [](const at::Tensor& tensor) -> py::object {
    const dh_packing* packing =
        tensor.has_storage() ? packing_of(tensor.storage().data_ptr()) : nullptr;
    if (!packing) return py::none();
    return py::make_tuple(packing->format, to_python(packing->dtype),
                          to_python(packing->sizes, packing->rank),
                          to_python(packing->storage_sizes, packing->storage_rank));
  });
  module.def("export_address", export_address, ReleaseGil());
  module.def("seal_loaded", seal_loaded);
  module.def("cast_format", cast_format, ReleaseGil());
  module.def("convert_storage", convert_storage, ReleaseGil());
}

}  // namespace

PYBIND11_MODULE(_bridge, module) {
  bind_activation(module);
  bind_cards(module);
  bind_streams(module);
  bind_memory(module);
  bind_routes(module);
  bind_lowering(module);
  bind_graphs(module);
  bind_formats(module);
  bind_launch(module);
  bind_launch_lists(module);
  bind_process_groups(module);
  bind_vendor_operators(module);
  bind_exit(module);
}

}  // namespace devicehub
