// The allocators' pools, settings, statistics and snapshots, and memory that processes share.
#include <pybind11/stl.h>
#include <torch/csrc/profiler/combined_traceback.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "runtime/allocator.h"
#include "runtime/pinned.h"
#include "storage/sharing.h"

namespace devicehub {
namespace {

using namespace py::literals;

// Gives each traceback a list, and fills them all at once, since they share most of their frames.
class FrameLists {
 public:
  py::list of(const Traceback& traceback) {
    return traceback ? lists_[static_cast<torch::CapturedTraceback*>(traceback.get())] : py::list();
  }

  void fill() {
    std::vector<torch::CapturedTraceback*> tracebacks;
    for (const auto& [traceback, list] : lists_) tracebacks.push_back(traceback);
    const torch::SymbolizedTracebacks named = torch::symbolize(tracebacks);
    std::vector<py::dict> frames;
    for (const auto& frame : named.all_frames) {
      frames.push_back(py::dict("filename"_a = frame.filename, "line"_a = frame.lineno,
                                "name"_a = frame.funcname));
    }
    for (size_t i = 0; i < tracebacks.size(); ++i) {
      for (uint64_t frame : named.tracebacks[i]) lists_[tracebacks[i]].append(frames[frame]);
    }
  }

 private:
  std::unordered_map<torch::CapturedTraceback*, py::list> lists_;
};

py::dict segment_dict(int card, const Snapshot::Segment& segment, FrameLists& frames) {
  constexpr const char* kStates[] = {"inactive", "active_allocated", "active_pending_free"};
  const auto start = reinterpret_cast<uintptr_t>(segment.address);
  size_t total = 0, allocated = 0, active = 0, requested = 0;
  py::list blocks;
  for (const Snapshot::Piece& block : segment.blocks) {
    blocks.append(py::dict("address"_a = start + total, "size"_a = block.size,
                           "requested_size"_a = block.requested,
                           "state"_a = kStates[static_cast<int>(block.state)],
                           "frames"_a = frames.of(block.traceback)));
    total += block.size;
    allocated += block.state == Block::State::kAllocated ? block.size : 0;
    active += block.state != Block::State::kInactive ? block.size : 0;
    requested += block.requested;
  }
  return py::dict("device"_a = card, "address"_a = start, "total_size"_a = total,
                  "allocated_size"_a = allocated, "active_size"_a = active,
                  "requested_size"_a = requested, "stream"_a = segment.stream,
                  "segment_type"_a = segment.small ? "small" : "large",
                  "segment_pool_id"_a = py::make_tuple(0, segment.pool), "is_expandable"_a = false,
                  "frames"_a = py::list(), "blocks"_a = blocks);
}

py::dict entry_dict(const TraceEntry& entry, FrameLists& frames) {
  py::dict described("action"_a = kActionNames[static_cast<int>(entry.action)],
                     "size"_a = entry.size, "stream"_a = entry.stream,
                     "pool_id"_a = py::make_tuple(0, entry.pool),
                     "time_us"_a = entry.time.time_since_epoch() / std::chrono::microseconds(1),
                     "frames"_a = frames.of(entry.traceback));
  if (entry.action == Action::kOom) {
    described["device_free"] = entry.device_free;
  } else {
    described["addr"] = reinterpret_cast<uintptr_t>(entry.address);
  }
  return described;
}

py::tuple snapshot_of(int card, bool with_trace) {
  const Snapshot snapshot = take_snapshot(card, with_trace);
  FrameLists frames;
  py::list segments, trace;
  for (const auto& segment : snapshot.segments)
    segments.append(segment_dict(card, segment, frames));
  for (const TraceEntry& entry : snapshot.trace) trace.append(entry_dict(entry, frames));
  frames.fill();
  return py::make_tuple(segments, trace);
}

template <bool kWithCpp>
Traceback gather_traceback() {
  return torch::CapturedTraceback::gather(true, true, kWithCpp);
}

void record_history(bool on, int tracebacks, bool with_cpp, const std::vector<std::string>& skipped,
                    size_t most_entries, bool clear) {
  uint32_t actions = most_entries ? ~0u : 0;
  for (const std::string& name : skipped) {
    const auto found = std::ranges::find(kActionNames, name);
    TORCH_CHECK_VALUE(found != kActionNames.end(), "There is no action '", name, "' to skip.");
    actions &= ~(1u << (found - kActionNames.begin()));
  }
  recording.gather = with_cpp ? gather_traceback<true> : gather_traceback<false>;
  recording.tracebacks = static_cast<Tracebacks>(tracebacks);
  recording.actions = on ? actions : 0;
  recording.most_entries = most_entries;
  recording.on = on;
  if (clear || !on) clear_traces();
}

py::dict host_statistics() {
  const PinnedStats stats = pinned_stats();
  const auto amount = [](const c10::CachingAllocator::Stat& stat) {
    return py::dict("current"_a = stat.current, "peak"_a = stat.peak,
                    "allocated"_a = stat.allocated, "freed"_a = stat.freed);
  };
  const auto time = [](const c10::CachingAllocator::DurationStat& stat) {
    return py::dict("total"_a = stat.total, "max"_a = stat.max, "min"_a = stat.min,
                    "count"_a = stat.count, "avg"_a = stat.count ? stat.total / stat.count : 0);
  };
  return py::dict(
      "allocations"_a = amount(stats.blocks), "allocated_bytes"_a = amount(stats.bytes),
      "active_requests"_a = amount(stats.active_blocks),
      "active_bytes"_a = amount(stats.active_bytes), "num_host_alloc"_a = stats.allocating.count,
      "num_host_free"_a = stats.freeing.count, "host_alloc_time"_a = time(stats.allocating),
      "host_free_time"_a = time(stats.freeing));
}

void configure_allocator(bool caching, size_t largest_split, size_t most_unsplit_waste,
                         size_t large_segment, size_t segment_step, double collect_above,
                         const std::array<uint32_t, 64>& divisions) {
  auto& settings = allocator_settings;
  settings.caching = caching;
  settings.largest_split = largest_split;
  settings.most_unsplit_waste = most_unsplit_waste;
  settings.large_segment = large_segment;
  settings.segment_step = segment_step;
  settings.collect_above = collect_above;
  std::ranges::copy(divisions, settings.divisions.begin());
  settings.affect_each_request = !caching || std::ranges::max(divisions) > 1;
}

void observe_out_of_memory(py::object observer) {
  static py::list& observers = *new py::list;
  observers.append(observer);
  out_of_memory_observer = [](int card, size_t size, uint64_t allowed, uint64_t free) {
    const py::gil_scoped_acquire gil;
    for (const py::handle each : observers) each(card, size, allowed, free);
  };
}

}  // namespace

void bind_memory(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("memory_info", [](int card) {
    const MemoryInfo memory = memory_info(card);
    return std::pair(memory.free, memory.total);
  });
  module.def("set_memory_limit", set_memory_limit);
  module.def("configure_allocator", configure_allocator);
  module.def("observe_out_of_memory", observe_out_of_memory);
  module.def("snapshot", snapshot_of);
  module.def("record_history", record_history);

  module.def("retain_pool", retain_pool);
  module.def("release_pool", release_pool);
  module.def("pool_holders", pool_holders);
  module.def("configure_pool", configure_pool);
  module.def("empty_pool", empty_pool, without_gil);
  module.def("exchange_pool", [](int card, uint64_t pool) {
    return std::exchange(thread_state.pool.at(card), pool);
  });

  module.def("host_statistics", host_statistics);
  module.def("reset_host_statistics", reset_pinned_stats);
  module.def("empty_host_cache", empty_pinned_cache, without_gil);

  module.def("share_storage",
             [](const c10::Storage& storage) { return py::bytes(share_storage(storage)); });
  module.def("open_storage", open_storage);
  module.def("collect_shared_memory", collect_shared_memory);
  module.def("storages_in_use_elsewhere", storages_in_use_elsewhere);
}

}  // namespace devicehub
