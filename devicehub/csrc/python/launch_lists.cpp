// Runs a compiled graph: as usual at first, then under a recorder, and from then on as its list.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <list>

#include "calls/signature.h"
#include "dispatch/launch_recorder.h"
#include "plans/plan_cache.h"
#include "python/bindings.h"
#include "storage/graph.h"

namespace devicehub {
namespace {

namespace py = pybind11;

// One for each thread, since that is where plans belong.
class ListCache {
 public:
  struct Entry {
    std::string key;
    int calls = 0;
    std::shared_ptr<const LaunchList> list;
    size_t bytes() const { return key.size() + (list ? list->steps.size() * kStepBytes : 0); }
  };

  Entry& find(std::string_view key) {
    if (std::exchange(epoch_, PlanCache::invalidations()) != PlanCache::invalidations())
      shrink_to(0);
    if (const auto found = by_key_.find(key); found != by_key_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
    } else {
      shrink_to(kMostBytes);
      bytes_ += entries_.emplace_front(Entry{std::string(key)}).bytes();
      by_key_[entries_.front().key] = entries_.begin();
    }
    return entries_.front();
  }

  void keep(std::string_view key, std::shared_ptr<const LaunchList> list) {
    Entry& entry = find(key);
    bytes_ -= entry.bytes();
    entry.list = std::move(list);
    bytes_ += entry.bytes();
  }

 private:
  static constexpr size_t kStepBytes = 512, kMostBytes = 64 << 20;

  void shrink_to(size_t bytes) {
    for (; bytes_ > bytes; entries_.pop_back()) {
      bytes_ -= entries_.back().bytes();
      by_key_.erase(entries_.back().key);
    }
  }

  std::list<Entry> entries_;  // most recently used first
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key_;
  size_t bytes_ = 0;
  uint64_t epoch_ = 0;
};

std::optional<Stack> as_stack(py::handle values) {
  Stack stack;
  stack.reserve(py::len(values));
  for (const py::handle value : values) {
    PyObject* object = value.ptr();
    int overflows = 0;
    if (THPVariable_CheckExact(object)) {
      stack.emplace_back(THPVariable_Unpack(object));
    } else if (PyLong_CheckExact(object)) {
      stack.emplace_back(static_cast<int64_t>(PyLong_AsLongLongAndOverflow(object, &overflows)));
    } else if (PyFloat_CheckExact(object)) {
      stack.emplace_back(PyFloat_AS_DOUBLE(object));
    } else if (PyBool_Check(object)) {
      stack.emplace_back(object == Py_True);
    } else if (value.is_none()) {
      stack.emplace_back();
    } else {
      return std::nullopt;
    }
    if (overflows) return std::nullopt;
  }
  return stack;
}

py::tuple as_tuple(Stack stack) {
  py::tuple values(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) {
    c10::IValue& value = stack[i];
    values[i] = value.isTensor()   ? py::cast(std::move(value).toTensor())
                : value.isInt()    ? py::cast(value.toInt())
                : value.isDouble() ? py::cast(value.toDouble())
                : value.isBool()   ? py::cast(value.toBool())
                                   : py::none();
  }
  return values;
}

// What decides, beside its inputs, which launches a graph makes.
std::array<uint64_t, 3> thread_settings() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return {keys.included_.raw_repr(), keys.excluded_.raw_repr(),
          static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()) << 16 |
              thread_state.card << 8 | c10::GradMode::is_enabled() << 1 |
              at::globalContext().deterministicAlgorithms()};
}

// A dispatch mode, a tracer or a capture must see each operator.
bool is_watched() {
  return !(c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set).empty() ||
         thread_state.recorder || capture_of_this_thread();
}

bool add_inputs(const Stack& inputs, int card, c10::SmallVectorImpl<uint64_t>& words) {
  ska::flat_hash_map<const void*, int> firsts(2 * inputs.size());
  std::vector<int> storages;
  for (const c10::IValue& input : inputs) {
    if (!input.isTensor()) continue;
    const at::Tensor& tensor = input.toTensor();
    if (!is_ordinary(tensor) || !(tensor.is_cpu() || tensor.device() == device_of(card)))
      return false;
    const c10::Storage& storage = tensor.storage();
    storages.push_back(
        firsts.emplace(storage.unsafeGetStorageImpl(), storages.size()).first->second);
    words.push_back(storage.nbytes() << 2 | tensor.requires_grad() << 1 | tensor.is_inference());
  }
  return add_signature(inputs, storages.data(), words);
}

py::object record(ListCache& cache, std::string_view key, int card, py::handle function,
                  py::list values, Stack inputs) {
  const auto settings = thread_settings();
  const at::Generator& on_host = at::detail::getDefaultCPUGenerator();
  const at::Tensor draws = on_host.get_state();
  LaunchRecorder recorder(inputs, card);
  inputs.clear();
  py::object results = function(values);
  const auto outputs = as_stack(results);
  if (outputs && settings == thread_settings() && draws.equal(on_host.get_state()))
    cache.keep(key, recorder.finish(*outputs));
  return results;
}

// `graph` is a number that no other function has.
py::object run_prepared(uint64_t graph, int card, py::handle function, py::list values) {
  const bool is_plain = !backend.cpu_kernels && !backend.typed_buffers && !is_watched();
  auto inputs = is_plain ? as_stack(values) : std::nullopt;
  c10::SmallVector<uint64_t, 512> words{graph};
  if (!inputs || !add_inputs(*inputs, card, words)) {
    inputs.reset();
    return function(values);
  }
  for (uint64_t setting : thread_settings()) words.push_back(setting);
  const std::string_view key(reinterpret_cast<const char*>(words.data()), words.size_in_bytes());

  thread_local ListCache cache;
  ListCache::Entry& entry = cache.find(key);
  if (const auto list = entry.list) [[likely]] {
    values.attr("clear")();
    Stack outputs;
    {
      const py::gil_scoped_release others_may_run;
      outputs = list->run(std::move(*inputs));
    }
    return as_tuple(std::move(outputs));
  }
  // One try can fail by chance, as when another thread draws random numbers meanwhile.
  constexpr int kMostTries = 3;
  if (entry.calls <= kMostTries && entry.calls++ > 0)
    return record(cache, key, card, function, values, std::move(*inputs));
  inputs.reset();
  return function(values);
}

}  // namespace

void bind_launch_lists(py::module_& module) { module.def("run_prepared", run_prepared); }

}  // namespace devicehub
