// A Python plugin's device, allocator and storage.
#include <pybind11/stl.h>

#include <map>
#include <set>

#include "python/convert.h"
#include "python/python_plugin.h"

namespace devicehub {
namespace {

thread_local std::string last_message;

const char* python_message(void*) { return last_message.c_str(); }

// Buffers by the address of their first byte; the GIL guards it.
auto& buffers = *new std::map<uintptr_t, py::object>;

// A buffer that the host cannot address gets a made-up address, which faults if anyone reads it.
uintptr_t invent_address(size_t bytes) {
  static uintptr_t next = uintptr_t{1} << 54;
  return std::exchange(next, next + (bytes / 4096 + 1) * 4096);
}

std::pair<py::handle, uintptr_t> find_buffer(const void* address) {
  const auto value = reinterpret_cast<uintptr_t>(address);
  const auto after = buffers.upper_bound(value);
  if (after == buffers.begin()) return {Py_None, value};
  return {std::prev(after)->second, value - std::prev(after)->first};
}

py::object& event_at(dh_event event) { return *static_cast<py::object*>(event); }

dh_status ready_if(bool ready) { return ready ? DH_OK : DH_NOT_READY; }

void add_streams(dh_device_api& api) {
  api.stream_create = [](void* device, int32_t card, dh_stream* stream) {
    return in_python([&] { *stream = object_at(device).attr("new_stream")(card).release().ptr(); });
  };
  api.priority_range = [](void* device, int32_t, int32_t* least, int32_t* greatest) {
    return in_python([&] {
      std::tie(*least, *greatest) =
          object_at(device).attr("priority_range").cast<std::pair<int, int>>();
    });
  };
  api.stream_create_with_priority = [](void* device, int32_t card, int32_t priority,
                                       dh_stream* stream) {
    return in_python(
        [&] { *stream = object_at(device).attr("new_stream")(card, priority).release().ptr(); });
  };
  api.stream_synchronize = [](void*, int32_t, dh_stream stream) {
    return in_python([&] { object_at(stream).attr("record")().attr("synchronize")(); });
  };
  api.stream_query = [](void*, int32_t, dh_stream stream) {
    return in_python([&] { return ready_if(object_at(stream).attr("idle")().cast<bool>()); });
  };
  api.stream_wait = [](void*, int32_t, dh_stream stream, dh_event event) {
    return in_python([&] { object_at(stream).attr("wait")(event_at(event)); });
  };
  api.event_create = [](void*, int32_t, int32_t, dh_event* event) {
    return in_python([&] { *event = new py::object(py::none()); });
  };
  api.event_destroy = [](void*, int32_t, dh_event event) {
    in_python([&] { delete &event_at(event); });
  };
  api.event_record = [](void*, int32_t, dh_event event, dh_stream stream) {
    return in_python([&] { event_at(event) = object_at(stream).attr("record")(); });
  };
  api.event_synchronize = [](void*, int32_t, dh_event event) {
    return in_python([&] { event_at(event).attr("synchronize")(); });
  };
  api.event_query = [](void*, int32_t, dh_event event) {
    return in_python([&] {
      const py::object& recorded = event_at(event);
      return ready_if(recorded.is_none() || recorded.attr("done")().cast<bool>());
    });
  };
  api.event_elapsed = [](void*, int32_t, dh_event start, dh_event end, double* milliseconds) {
    return in_python([&] {
      *milliseconds = event_at(end).attr("milliseconds_since")(event_at(start)).cast<double>();
    });
  };
}

void* add_buffer(py::object buffer, size_t bytes) {
  void* address = backend.allocator.host_addressable
                      ? py::buffer(buffer).request(true).ptr
                      : reinterpret_cast<void*>(invent_address(bytes));
  buffers[reinterpret_cast<uintptr_t>(address)] = std::move(buffer);
  return address;
}

void drop_buffer(void*, int32_t, void* address) {
  in_python([&] { buffers.extract(reinterpret_cast<uintptr_t>(address)); });
}

// A key's first byte is the length of the plugin's own.
void add_sharing(dh_allocator_api& api) {
  api.share = [](void* allocator, int32_t card, void* address, size_t, void* key) {
    return in_python([&] {
      const std::string given =
          py::bytes(object_at(allocator).attr("share")(card, find_buffer(address).first));
      TORCH_CHECK(given.size() < DH_KEY_BYTES, "Allocator.share gave a key of ", given.size(),
                  " bytes, and at most ", DH_KEY_BYTES - 1, " fit.");
      (static_cast<char>(given.size()) + given).copy(static_cast<char*>(key), DH_KEY_BYTES);
    });
  };
  api.open_shared = [](void* allocator, int32_t card, const void* key, size_t bytes,
                       void** address) {
    return in_python([&] {
      const auto* counted = static_cast<const char*>(key);
      *address = add_buffer(
          object_at(allocator).attr("open_shared")(card, py::bytes(counted + 1, *counted), bytes),
          bytes);
    });
  };
  api.close_shared = [](void* allocator, int32_t card, const void*, void* address) {
    drop_buffer(allocator, card, address);
  };
}

dh_status describe_properties(void* device, int32_t index, dh_card_properties* found) {
  return in_python([&] {
    static auto& names = *new std::set<std::string>;
    const py::object card = object_at(device).attr("cards")[py::int_(index)];
    card.attr("uuid").cast<std::string>().copy(reinterpret_cast<char*>(found->uuid),
                                               sizeof found->uuid);
    const py::dict numbers(card.attr("properties"));
    TORCH_CHECK(numbers.size() <= DH_MAX_PROPERTIES, "A card has at most ", DH_MAX_PROPERTIES,
                " properties.");
    for (const auto [name, value] : numbers) {
      found->names[found->count] = names.insert(name.cast<std::string>()).first->c_str();
      found->values[found->count++] = value.cast<int64_t>();
    }
  });
}

dh_status allocate_buffer(void* allocator, int32_t card, size_t bytes, void** address) {
  return in_python([&] {
    py::object buffer;
    try {
      buffer = object_at(allocator).attr("allocate")(card, bytes);
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_MemoryError)) throw;
      return DH_OUT_OF_MEMORY;
    }
    *address = add_buffer(std::move(buffer), bytes);
    return DH_OK;
  });
}

dh_status copy_buffer(void* context, int32_t, void* to, const void* from, size_t bytes,
                      dh_direction direction, dh_stream stream, int32_t) {
  return in_python([&] {
    static const py::handle copy = interned("copy"), upload = interned("upload"),
                            download = interned("download");
    const py::handle allocator = object_at(context);
    const auto [buffer, offset] = find_buffer(direction == DH_TO_HOST ? from : to);
    const auto size = static_cast<py::ssize_t>(bytes);
    if (direction == DH_ON_DEVICE) {
      const auto [source, source_offset] = find_buffer(from);
      allocator.attr(copy)(buffer, offset, source, source_offset, bytes, stream_object(stream));
    } else if (direction == DH_TO_DEVICE) {
      allocator.attr(upload)(buffer, offset, py::memoryview::from_memory(from, size),
                             stream_object(stream));
    } else {
      allocator.attr(download)(buffer, offset, py::memoryview::from_memory(to, size),
                               stream_object(stream));
    }
  });
}

}  // namespace

dh_table python_table(size_t size, py::object context) {
  return {size, DH_ABI_VERSION, context.release().ptr(), python_message};
}

bool is_python(const dh_table& table) { return table.message == python_message; }

dh_status declined_or_rethrow(py::error_already_set& error) {
  if (!error.matches(py::module_::import("devicehub.plugin").attr("Declined"))) {
    ++failure_count();
    throw;
  }
  last_message = py::str(error.value());
  return DH_DECLINED;
}

py::tuple locate(const void* address) {
  const auto [buffer, offset] = find_buffer(address);
  return py::make_tuple(buffer, offset);
}

py::object stream_object(dh_stream stream) {
  if (!stream) return py::none();
  return is_python(backend.device.table) ? py::reinterpret_borrow<py::object>(object_at(stream))
                                         : py::int_(reinterpret_cast<uintptr_t>(stream));
}

uintptr_t device_table(py::object device) {
  auto* api = new dh_device_api{python_table(sizeof(dh_device_api), device)};
  api->count = [](void* context, int32_t* cards) {
    return in_python(
        [&] { *cards = static_cast<int32_t>(py::len(object_at(context).attr("cards"))); });
  };
  api->describe = [](void* context, int32_t index, dh_card_info* info) {
    return in_python([&] {
      const py::object card = object_at(context).attr("cards")[py::int_(index)];
      card.attr("name").cast<std::string>().copy(info->name, sizeof info->name - 1);
      info->total_memory = card.attr("total_memory").cast<uint64_t>();
    });
  };
  api->properties = describe_properties;
  if (!device.attr("new_stream").is_none()) add_streams(*api);
  return reinterpret_cast<uintptr_t>(api);
}

uintptr_t allocator_table(py::object allocator) {
  auto* api = new dh_allocator_api{python_table(sizeof(dh_allocator_api), allocator)};
  api->host_addressable = allocator.attr("host_addressable").cast<bool>();
  api->allocate = allocate_buffer;
  api->free = drop_buffer;
  api->copy = copy_buffer;
  add_sharing(*api);
  return reinterpret_cast<uintptr_t>(api);
}

uintptr_t storage_table(py::object lay_out) {
  auto* api = new dh_storage_api{python_table(sizeof(dh_storage_api), std::move(lay_out))};
  api->lay_out = [](void* context, dh_packing* packing) {
    return in_python([&] {
      const py::tuple logical = to_python(packing->sizes, packing->rank);
      const py::object shape =
          object_at(context)(packing->format, to_python(packing->dtype), logical);
      packing->plain = shape.is_none();
      const auto sizes =
          (packing->plain ? py::object(logical) : shape).cast<std::vector<int64_t>>();
      TORCH_CHECK(sizes.size() <= DH_MAX_PACKED_RANK, "A storage shape has at most 16 dimensions.");
      packing->storage_rank = static_cast<int32_t>(sizes.size());
      std::copy(sizes.begin(), sizes.end(), packing->storage_sizes);
    });
  };
  return reinterpret_cast<uintptr_t>(api);
}

}  // namespace devicehub
