// The plugin shares segments. This file sees to it that no block is reused while another process
// needs it, through the owner's *ledger*: an anonymous file with a byte for each handle. A receiver
// marks its handle's byte as opened, and holds a read lock on the byte of the block's first handle.
// The system drops that lock if the receiver dies, which a count of references would not survive.
#include "storage/sharing.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <random>

#include "runtime/copy_bytes.h"
#include "runtime/host_wait.h"
#include "storage/lazy_clone.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

using SegmentKey = std::array<char, DH_KEY_BYTES>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

enum Entry : char { kSent, kOpened, kWithdrawn };

struct Handle {
  pid_t owner;
  int ledger;            // its descriptor there
  uint64_t ledger_name;  // by which a later file of that number is told from it
  off_t loan, entry;     // bytes of the ledger: that of the block's first handle, and this one's
  SegmentKey key;
  size_t segment_bytes, offset, block_bytes, bytes;
  bool has_format;
  dh_packing packing;
};

// A block that has handles.
struct Loan {
  c10::DataPtr memory;
  WeakStorage storage;
  std::vector<off_t> entries;
};

// These count their users, since each must be closed before it is opened again. Closing any
// descriptor of a file drops all of the process's locks on it.
struct OpenLedger {
  int file;
  int users = 0;
};
struct OpenSegment {
  int card;
  void* address;
  int users = 0;
};
struct OpenLoan {
  std::optional<WeakStorage> storage;
  int users = 0;
};

struct Books {
  // A Python plugin may collect garbage, and so free a storage, while it is held.
  std::recursive_mutex mutex;
  const pid_t process = getpid();
  const uint64_t ledger_name = uint64_t{std::random_device()()} << 32 | process;
  int ledger = -1;
  off_t entry_count = 0;
  std::map<const Block*, Loan> loans;

  std::map<uint64_t, OpenLedger> ledgers;
  std::map<SegmentKey, OpenSegment> segments;
  std::map<std::pair<uint64_t, off_t>, OpenLoan> borrowed;
  std::vector<std::pair<int, Handle>> to_return;  // with their cards
};

// A forked child neither owns its parent's loans nor holds its locks.
Books& books() {
  static Books* current =
      (pthread_atfork(nullptr, nullptr, [] { current = new Books; }), new Books);
  return *current;
}

struct Locked {
  WithoutGil unlocked;
  std::lock_guard<std::recursive_mutex> lock{books().mutex};
};

bool lock_byte(int file, off_t byte, short kind, int command = F_SETLK) {
  struct flock range = {.l_type = kind, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  int result = 0;
  while ((result = fcntl(file, command, &range)) != 0 && errno == EINTR) continue;
  return result == 0;
}

Entry read_entry(int file, off_t byte) {
  Entry entry = kSent;
  return pread(file, &entry, 1, byte) == 1 ? entry : kSent;
}

bool write_entry(int file, off_t byte, Entry entry) { return pwrite(file, &entry, 1, byte) == 1; }

// Ends the loan if nobody needs it.
bool withdraw(const Loan& loan) {
  const int ledger = books().ledger;
  const off_t first = loan.entries.front();
  if (block_of(loan.memory)->references > 1 || !lock_byte(ledger, first, F_WRLCK)) return false;
  const auto opened = [&](off_t entry) { return read_entry(ledger, entry) == kOpened; };
  const bool ended =
      std::ranges::all_of(loan.entries, opened) && write_entry(ledger, first, kWithdrawn);
  lock_byte(ledger, first, F_UNLCK);
  return ended;
}

// Undoes as much of `borrow` as was done.
void give_back(const Handle& handle, bool has_segment) {
  Books& all = books();
  if (has_segment && --all.segments.at(handle.key).users == 0) {
    const OpenSegment segment = all.segments.extract(handle.key).mapped();
    const auto& api = backend.allocator;
    api.close_shared(api.table.context, segment.card, handle.key.data(), segment.address);
  }
  OpenLedger& ledger = all.ledgers.at(handle.ledger_name);
  if (--all.borrowed.at({handle.ledger_name, handle.loan}).users == 0) {
    all.borrowed.erase({handle.ledger_name, handle.loan});
    lock_byte(ledger.file, handle.loan, F_UNLCK);
  }
  if (--ledger.users == 0) close(all.ledgers.extract(handle.ledger_name).mapped().file);
}

// The owner cannot see this process's streams, so they must be done first. That cannot be waited
// for during a capture.
void return_borrowed() noexcept {
  if (capture_count || !backend.may_release()) return;
  std::vector<std::pair<int, Handle>> due;
  if (const Locked locked; true) due.swap(books().to_return);
  for (const auto& [card, handle] : due) {
    try {
      synchronize_card(card);
      const Locked locked;
      give_back(handle, true);
    } catch (...) {
      raise_at_next_wait(std::current_exception());
      const Locked locked;
      books().to_return.emplace_back(card, handle);
    }
  }
}

// One block's loan, or all.
void end_loans(const Block* block) {
  std::vector<Loan> ended;  // freed outside the lock
  const Locked locked;
  auto& loans = books().loans;
  auto [loan, last] = block ? loans.equal_range(block) : std::pair(loans.begin(), loans.end());
  while (loan != last) {
    const auto each = loan++;
    if (withdraw(each->second)) ended.push_back(std::move(loans.extract(each).mapped()));
  }
}

int open_ledger(const Handle& handle) {
  const std::string path = c10::str("/proc/", handle.owner, "/fd/", handle.ledger);
  std::error_code error;
  const bool is_there = std::filesystem::read_symlink(path, error) ==
                        c10::str("/memfd:devicehub", handle.ledger_name, " (deleted)");
  const int file = is_there ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  TORCH_CHECK(file >= 0, "This tensor's memory belongs to process ", handle.owner,
              ", which has ended, or is another user's or in another container. Keep the sender "
              "alive while its tensors are in use, or send a CPU copy.");
  return file;
}

constexpr const char* kGone =
    "This handle was opened before, and its sender has since freed the tensor: ask for a new one.";

struct Borrowed {
  pid_t process;
  int card;
  Handle handle;
};

void free_borrowed(void* context) {
  const std::unique_ptr<Borrowed> borrowed(static_cast<Borrowed*>(context));
  if (borrowed->process != getpid() || !backend.may_release()) return;
  if (const Locked locked; true) books().to_return.emplace_back(borrowed->card, borrowed->handle);
  return_borrowed();
}

c10::DataPtr borrow(int card, const Handle& handle) {
  Books& all = books();
  if (!all.ledgers.contains(handle.ledger_name))
    all.ledgers[handle.ledger_name] = {open_ledger(handle)};
  OpenLedger& ledger = all.ledgers[handle.ledger_name];
  ++ledger.users;
  ++all.borrowed[{handle.ledger_name, handle.loan}].users;
  try {
    TORCH_CHECK(lock_byte(ledger.file, handle.loan, F_RDLCK, F_SETLKW),
                "Cannot lock a handle: ", std::strerror(errno));
    TORCH_CHECK(read_entry(ledger.file, handle.loan) != kWithdrawn, kGone);
    if (!all.segments.contains(handle.key)) {
      const auto& api = backend.allocator;
      void* address = nullptr;
      check(api.open_shared(api.table.context, card, handle.key.data(), handle.segment_bytes,
                            &address),
            api.table, "opening another process's memory");
      all.segments[handle.key] = {card, address};
    }
    const int opened_on = all.segments[handle.key].card;
    TORCH_CHECK(opened_on == card, "This memory is already open on ", device_of(opened_on),
                ", so it cannot be opened on ", device_of(card), " too: copy it from there.");
  } catch (...) {
    give_back(handle, false);
    throw;
  }
  OpenSegment& segment = all.segments[handle.key];
  ++segment.users;
  write_entry(ledger.file, handle.entry, kOpened);
  return {static_cast<char*>(segment.address) + handle.offset, new Borrowed{getpid(), card, handle},
          free_borrowed, device_of(card)};
}

c10::Storage open_own(int card, const Handle& handle) {
  auto& loans = books().loans;
  const auto found = std::ranges::find(
      loans, handle.loan, [](const auto& each) { return each.second.entries.front(); });
  TORCH_CHECK(found != loans.end(), kGone);
  Loan& loan = found->second;
  TORCH_CHECK(loan.memory.device() == device_of(card), "This process has the tensor on ",
              loan.memory.device(), ", not on ", device_of(card), ".");
  write_entry(books().ledger, handle.entry, kOpened);
  if (auto known = loan.storage.lock(); known && known->data() == loan.memory.get()) return known;
  const c10::Storage storage = storage_over(another_reference(loan.memory), handle.bytes);
  loan.storage = storage.getWeakStorageImpl();
  return storage;
}

// Host memory lives on in a forked child, which must not find its own tensors in a shared segment.
void move_to_own_segment(const c10::Storage& storage) {
  const Block& block = *block_of(storage.data_ptr());
  if (!block.pool && !block.adopted) return;
  TORCH_CHECK(!block.exported, "A tensor of ", backend.name,
              " whose address has left through DLPack or a slice of its storage cannot be shared "
              "between processes: send a clone.");
  prepare_to_move(storage);
  const Stream stream = Stream::current(block.stream.card);
  c10::DataPtr alone = allocate_alone(stream, block.requested);
  copy_bytes(alone.get(), block.address, block.requested, DH_ON_DEVICE, stream, false);
  if (block.packing) set_packing(alone, *block.packing);
  record_stream(storage.data_ptr(), stream);
  storage.set_data_ptr_noswap(std::move(alone));
}

}  // namespace

std::string share_storage(const c10::Storage& storage) {
  const auto& api = backend.allocator;
  TORCH_CHECK_NOT_IMPLEMENTED(api.share, "the plugin has no way to");
  const Stream stream = Stream::current(resolve_card(storage.device().index()));
  stream.forbid_in_capture("Sending a tensor to another process");
  materialize(storage);
  const Block* given = block_of(storage.data_ptr());
  TORCH_CHECK(given && !given->borrowed, "This tensor's memory came from ",
              given ? "another process" : "DLPack or a slice of a storage",
              ", and only its owner can share it: send a clone.");
  // A queue sends from a thread of its own, whose current stream is not the program's.
  given->stream.synchronize();
  if (backend.cpu_kernels) move_to_own_segment(storage);
  stream.synchronize();

  Block& block = *block_of(storage.data_ptr());
  const auto [start, segment_bytes] = segment_of(block);
  Handle handle{};
  const dh_status status =
      api.share(api.table.context, stream.card, start, segment_bytes, handle.key.data());
  TORCH_CHECK_NOT_IMPLEMENTED(status != DH_DECLINED, message_of(api.table));
  check(status, api.table, "sharing memory with other processes");

  const Locked locked;
  Books& all = books();
  if (all.ledger < 0)
    all.ledger = memfd_create(c10::str("devicehub", all.ledger_name).c_str(), MFD_CLOEXEC);
  TORCH_CHECK(all.ledger >= 0, "Cannot make a handle: ", std::strerror(errno));
  loan_collector = end_loans;
  block.exported = block.lent = true;
  if (!all.loans.contains(&block))
    all.loans.emplace(&block,
                      Loan{another_reference(storage.data_ptr()), storage.getWeakStorageImpl()});
  auto& entries = all.loans.at(&block).entries;
  handle.entry = entries.emplace_back(all.entry_count++);
  handle.loan = entries.front();
  handle.owner = all.process;
  handle.ledger = all.ledger;
  handle.ledger_name = all.ledger_name;
  handle.segment_bytes = segment_bytes;
  handle.offset = block.address - start;
  handle.bytes = storage.nbytes();
  if ((handle.has_format = block.packing != nullptr)) handle.packing = *block.packing;
  handle.block_bytes = block.requested;
  return {reinterpret_cast<const char*>(&handle), sizeof handle};
}

c10::Storage open_storage(int card, const std::string& bytes) {
  Handle handle;
  TORCH_CHECK(bytes.size() == sizeof handle && backend.allocator.open_shared,
              "This is not the handle of a tensor of ", backend.name,
              ", or it is from another release of devicehub.");
  std::memcpy(&handle, bytes.data(), sizeof handle);
  ensure_started(card);

  const Locked locked;
  if (handle.ledger_name == books().ledger_name) return open_own(card, handle);
  c10::DataPtr memory = borrow(card, handle);
  auto& known = books().borrowed.at({handle.ledger_name, handle.loan}).storage;
  if (auto storage = known ? known->lock() : nullptr) {
    give_back(handle, true);
    delete static_cast<Borrowed*>(memory.release_context());
    return storage;
  }
  const c10::Storage storage =
      storage_over(adopt_borrowed(card, std::move(memory), handle.block_bytes), handle.bytes);
  storage.unsafeGetStorageImpl()->set_resizable(false);
  if (handle.has_format) set_packing(storage.data_ptr(), handle.packing);
  known = storage.getWeakStorageImpl();
  return storage;
}

void collect_shared_memory() {
  return_borrowed();
  end_loans(nullptr);
}

size_t storages_in_use_elsewhere() {
  const Locked locked;
  return std::ranges::count_if(books().loans, [ledger = books().ledger](const auto& each) {
    const off_t first = each.second.entries.front();
    return !lock_byte(ledger, first, F_WRLCK) || !lock_byte(ledger, first, F_UNLCK);
  });
}

}  // namespace devicehub
