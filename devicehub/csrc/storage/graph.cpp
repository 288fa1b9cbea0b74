#include "storage/graph.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "runtime/allocator.h"
#include "runtime/blocking_launches.h"
#include "runtime/generator.h"
#include "runtime/host_wait.h"
#include "runtime/timeline.h"
#include "storage/lazy_clone.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

int format_of(const c10::StorageImpl& storage) {
  const dh_packing* packing = packing_of(storage.data_ptr());
  return packing && !packing->plain ? packing->format : INT_MIN;
}

// Fixes the addresses of the storages in use.
void close_capture(Capture& capture) {
  capture.open = false;
  capture.moves_seen = storage_moves;
  for (auto& [key, use] : capture.uses) {
    if (const auto storage = use.storage.lock()) {
      use.address = storage->data();
      use.format = format_of(*storage);
    }
  }
  std::erase_if(capture.uses, [](const auto& entry) { return !entry.second.address; });
}

// Whether one of them has since moved, or changed its format.
bool is_stale(Capture& capture) {
  const uint64_t moves = storage_moves;
  if (moves == capture.moves_seen) return false;
  for (const auto& [key, use] : capture.uses) {
    const auto storage = use.storage.lock();
    // A result may be given up, by deleting it or by emptying its storage.
    if (!storage || (!use.kept && !storage->data())) continue;
    if (storage->data() != use.address || format_of(*storage) != use.format) return true;
  }
  capture.moves_seen = moves;
  return false;
}

}  // namespace

std::pair<const GraphGenerator&, uint64_t> draw_in_graph(
    Capture& capture, const std::optional<at::Generator>& generator, int card, uint64_t increment) {
  GraphGenerator& entry = entry_for(capture, generator_or_default(generator, card));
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

void note_use(Capture& capture, const at::TensorBase& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone() || !tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  materialize(storage);  // a later write would move it
  if (capture.hidden) return;
  if (Block* block = block_of(storage.data_ptr())) block->used_by_graph = true;
  const bool from_outside = storage.data() && !is_in_graph_pool(storage.data_ptr());
  capture.uses.try_emplace(
      storage.unsafeGetStorageImpl(),
      Capture::Use{storage.getWeakStorageImpl(), from_outside ? storage : c10::Storage()});
}

PoolMemory::PoolMemory(const std::vector<at::Tensor>& tensors) {
  std::set<const Block*> seen;
  for (const at::Tensor& tensor : tensors) {
    const Block* block = block_of(tensor.storage().data_ptr());
    if (!block || !block->in_graph_pool || !seen.insert(block).second) continue;
    members_.push_back({tensor.storage(), block->stream, block->pool_number(), block->address,
                        block->requested,
                        block->packing ? std::optional(*block->packing) : std::nullopt});
  }
}

void PoolMemory::give_up() {
  for (const Member& member : members_) {
    wait_for_other_streams(member.storage.data_ptr());
    member.storage.set_data_ptr_noswap({nullptr, device_of(member.stream.card)});
  }
}

bool PoolMemory::take_again() {
  for (const Member& member : members_) {
    c10::DataPtr memory = allocate_at(member.stream, member.pool, member.address, member.bytes);
    if (!memory) return false;
    if (member.packing) set_packing(memory, *member.packing);
    member.storage.set_data_ptr_noswap(std::move(memory));
  }
  return true;
}

uint64_t Graph::new_pool() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

Graph::~Graph() {
  if (!backend.may_release()) return;
  // Its wait may find that a replay has failed. That is raised only once, so a second try can work.
  std::exception_ptr failure;
  for (int attempt = 0; attempt < 2 && capture_; ++attempt) {
    try {
      reset();
    } catch (const std::exception& error) {
      const auto* known = dynamic_cast<const c10::Error*>(&error);
      if (!failure && !replayed_on_.empty() && known && is_device_failure(*known)) {
        failure = std::current_exception();
      } else {
        TORCH_WARN("A graph could not be released: ", error.what());
      }
    }
  }
  if (failure) raise_at_next_wait(failure);
}

void Graph::begin(uint64_t pool) {
  const auto& api = backend.device;
  TORCH_CHECK_NOT_IMPLEMENTED(api.capture_begin, backend.name, " cannot capture graphs.");
  TORCH_CHECK(!capture_,
              "This graph has been captured already: call reset() first, or make another.");
  origin_ = Stream::current(resolve_card(-1));
  TORCH_CHECK(origin_.index != 0, "A graph cannot be captured on the default stream: use torch.",
              backend.name, ".graph(), or capture inside `with torch.", backend.name,
              ".Stream():`.");
  TORCH_CHECK(!origin_.capture(), "The stream is already being captured into another graph.");
  // Lazy clones that the capture uses are copied on the default stream.
  if (lazy_reference_count) Stream{origin_.card, 0}.wait_for_all_others();
  check(api.capture_begin(api.table.context, origin_.card, origin_.handle()), api.table,
        "beginning a capture");
  capture_ = std::make_shared<Capture>(
      Capture{pool ? pool : new_pool(), origin_.index == kHiddenCaptureStream});
  set_begun_capture(capture_);
  capturing_ = true;
  // A cast from before would go stale in the graph, and one from within has no values yet after it.
  at::autocast::clear_cache();
  retain_pool(origin_.card, capture_->pool);
  origin_.begin_capture(capture_.get());
}

void Graph::end() {
  TORCH_CHECK(capturing_, "This graph is not being captured.");
  const auto& api = backend.device;
  capturing_ = false;
  // A device may take a stream for unjoined if it has so much as recorded an event since it joined
  // back. If the capture is spoilt this fails too, and ending it says why.
  try {
    origin_.rejoin_capture();
  } catch (const c10::Error&) {
  }
  const dh_status status =
      api.capture_end(api.table.context, origin_.card, origin_.handle(), &handle_);
  origin_.end_capture();
  close_capture(*capture_);
  at::autocast::clear_cache();
  if (status != DH_OK) {
    handle_ = nullptr;
    reset();
    fail(status, api.table, "ending a capture");
  }
}

void Graph::replay() {
  TORCH_CHECK(handle_, "This graph holds no finished capture.");
  const Stream stream = Stream::current(origin_.card);
  TORCH_CHECK(!capture_of_this_thread(),
              "A graph cannot be replayed while another is being captured.");
  TORCH_CHECK(!is_stale(*capture_),
              "A tensor that this graph uses has moved since the capture, by a resize or a change "
              "of format: capture the graph again.");
  if (std::find(replayed_on_.begin(), replayed_on_.end(), stream) == replayed_on_.end()) {
    // The generators' words were allocated on the default stream, which may still be using them.
    if (stream.index != 0) Event(Stream{stream.card, 0}).block(stream);
    replayed_on_.push_back(stream);
  }
  for (const GraphGenerator& entry : capture_->generators) {
    if (!entry.offset.defined()) continue;
    const c10::InferenceMode in_or_out_of_it;
    const RandomState state = draw(entry.generator, stream.card, entry.increment);
    at::Tensor(entry.seed).fill_(static_cast<int64_t>(state.seed));
    at::Tensor(entry.offset).fill_(static_cast<int64_t>(state.offset));
  }
  const auto& api = backend.device;
  SpanTimer timer("graph replay", stream);
  check(api.graph_launch(api.table.context, stream.card, handle_, stream.handle()), api.table,
        "replaying a graph");
  timer.launched();
  wait_if_blocking("graph replay", stream);
}

void Graph::reset() {
  if (capturing_) end();
  if (!capture_) return;
  for (Stream stream : replayed_on_) stream.synchronize();
  replayed_on_.clear();
  const auto& api = backend.device;
  if (handle_) api.graph_destroy(api.table.context, origin_.card, std::exchange(handle_, nullptr));
  release_pool(origin_.card, std::exchange(capture_, nullptr)->pool);
}

uint64_t Graph::pool() const {
  TORCH_CHECK(capture_, "A graph has a pool only once it is captured.");
  return capture_->pool;
}

}  // namespace devicehub
