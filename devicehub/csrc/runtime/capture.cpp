#include "runtime/capture.h"

#include <c10/util/ScopeExit.h>

#include "runtime/allocator.h"
#include "runtime/generator.h"
#include "tensors/storage.h"

namespace devicehub {
namespace {

thread_local std::weak_ptr<Capture> begun;

int format_of(const c10::StorageImpl& storage) {
  const dh_packing* packing = packing_of(storage.data_ptr());
  return packing && !packing->plain ? packing->format : INT_MIN;
}

}  // namespace

Capture* Capture::of_this_thread() {
  if (!capture_count.load(std::memory_order_relaxed)) return nullptr;
  for (int card = 0; card < kMaxCards; ++card) {
    if (Capture* capture = Stream::current(card).capture()) return capture;
  }
  const auto capture = begun.lock();
  return capture && capture->open ? capture.get() : nullptr;
}

void Capture::set_begun(std::weak_ptr<Capture> capture) { begun = std::move(capture); }

GraphGenerator& Capture::entry_for(const at::Generator& generator) {
  static std::atomic<uint64_t> last_id = 0;
  const auto known = std::ranges::find(generators, generator, &GraphGenerator::generator);
  return known != generators.end() ? *known
                                   : generators.emplace_back(GraphGenerator{generator, ++last_id});
}

std::pair<const GraphGenerator&, uint64_t> Capture::draw(
    const std::optional<at::Generator>& generator, int card, uint64_t increment) {
  GraphGenerator& entry = entry_for(generator_or_default(generator, card));
  if (!entry.offset.defined()) {
    // Not from the graph's pool, whose memory its earlier kernels may overwrite on each replay.
    const uint8_t stream = std::exchange(thread_state.stream[card], 0);
    const auto restore = c10::make_scope_exit([&] { thread_state.stream[card] = stream; });
    const Spec word = contiguous_spec({1}, at::kLong);
    entry.seed = new_tensor(word, card);
    entry.offset = new_tensor(word, card);
  }
  return {entry, std::exchange(entry.increment, entry.increment + whole_steps(increment))};
}

void Capture::use(const at::TensorBase& tensor) {
  if (hidden || !tensor.defined() || !tensor.is_privateuseone() || !tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  const bool from_outside = storage.data() && !is_in_graph_pool(storage.data_ptr());
  uses.try_emplace(storage.unsafeGetStorageImpl(),
                   Use{storage.getWeakStorageImpl(), from_outside ? storage : c10::Storage()});
}

void Capture::close() {
  open = false;
  moves_seen = storage_moves;
  for (auto& [key, use] : uses) {
    if (const auto storage = use.storage.lock()) {
      use.address = storage->data();
      use.format = format_of(*storage);
    }
  }
  std::erase_if(uses, [](const auto& entry) { return !entry.second.address; });
}

bool Capture::is_stale() {
  const uint64_t moves = storage_moves;
  if (moves == moves_seen) return false;
  for (const auto& [key, use] : uses) {
    const auto storage = use.storage.lock();
    // A result may be given up, by deleting it or by emptying its storage.
    if (!storage || (!use.kept && !storage->data())) continue;
    if (storage->data() != use.address || format_of(*storage) != use.format) return true;
  }
  moves_seen = moves;
  return false;
}

}  // namespace devicehub
