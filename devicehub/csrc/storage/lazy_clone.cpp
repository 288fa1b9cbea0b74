#include "storage/lazy_clone.h"

#include "runtime/copy_bytes.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

// Earlier releases of torch make the copy themselves, on the current card and without its format.
#if __has_include(<c10/core/StorageMaterializer.h>)

void take_own_memory(c10::StorageImpl* storage) {
  const c10::DataPtr& shared = storage->data_ptr();
  if (!is_lazy(shared)) return;  // it has been resized since
  Block& block = *block_of(shared);
  const int card = block.stream.card;
  // The copy must not become part of a graph. Beginning one has put this stream after all others.
  const bool capturing = capture_of_this_thread();
  const Stream stream = capturing ? Stream{card, 0} : Stream::current(card);
  if (block.references == 1) {
    // The storages that have left may still be read, on streams that the program need not order.
    capturing ? stream.synchronize() : stream.wait_for_all_others();
    return storage->set_data_ptr_noswap(another_reference(shared));
  }
  c10::DataPtr own = allocate_on(stream, block.requested);
  if (capturing) {
    const auto& api = backend.allocator;
    check(api.copy(api.table.context, card, own.get(), shared.get(), block.requested, DH_ON_DEVICE,
                   stream.handle(), true),
          api.table, "a copy");
  } else {
    copy_bytes(own.get(), shared.get(), block.requested, DH_ON_DEVICE, stream, false);
  }
  if (block.packing) set_packing(own, *block.packing);
  if (block.from_file) mark_from_file(own);
  record_streams_of(shared, own);
  record_stream(shared, stream);
  storage->set_data_ptr_noswap(std::move(own));
}

bool share_until_written(const c10::Storage& storage, const c10::Storage& clone) {
  for (const c10::Storage* each : {&clone, &storage}) {
    each->set_data_ptr_noswap(lazy_reference(storage.data_ptr()));
    each->unsafeGetStorageImpl()->clear_materializer();
    each->unsafeGetStorageImpl()->set_materializer(take_own_memory);
  }
  return true;
}

#else
bool share_until_written(const c10::Storage&, const c10::Storage&) { return false; }
#endif

}  // namespace

c10::Storage lazy_clone(const c10::Storage& storage) {
  const Block* block = block_of(storage.data_ptr());
  const c10::Storage clone = storage_over(allocate(storage.device().index(), 0), storage.nbytes());
  const bool can_wait = block && !block->exported && !block->in_graph_pool &&
                        !block->used_by_graph && !capture_count &&
                        block->stream == Stream::current(block->stream.card);
  if (!can_wait || !share_until_written(storage, clone))
    clone.set_data_ptr_noswap(copy_of(storage, storage.nbytes()));
  return clone;
}

void materialize(const c10::Storage& storage) {
  if (storage && is_lazy(storage.data_ptr())) storage.mutable_data_ptr();
}

}  // namespace devicehub
