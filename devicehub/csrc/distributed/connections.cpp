#include "distributed/connections.h"

#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace devicehub::distributed {
namespace {

struct Living {
  std::recursive_mutex mutex;
  std::set<Connections*> connections;
}& living = *new Living;

StorePointer within(const StorePointer& store, const std::string& prefix) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

// Returns when all ranks have called it.
void meet(c10d::Store& store, int rank, int size, Milliseconds timeout) {
  const auto count = [&](const std::string& stage) {
    if (store.add(stage, 1) == size) store.set("all " + stage, std::string("yes"));
  };
  try {
    count("arrived");
    store.wait({"all arrived"}, timeout);
    // The store may live in rank 0, which must not exit while others are reading it.
    count("left");
    if (rank == 0) store.wait({"all left"}, timeout);
  } catch (const std::exception& error) {
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    C10_THROW_ERROR(DistBackendError,
                    c10::str("Not all of ", size, " ranks made this call within ", timeout.count(),
                             " ms; one may have died: ",
                             from_torch ? from_torch->what_without_backtrace() : error.what()));
  }
}

}  // namespace

Connections::Connections(Connect connect, StorePointer store, int rank, int size,
                         Milliseconds timeout, Settings settings)
    : connect_(std::move(connect)),
      store_(std::move(store)),
      rank_(rank),
      size_(size),
      settings_(std::move(settings)),
      timeout_(timeout) {
  const WithoutGil unlocked;
  const std::lock_guard lock(living.mutex);
  living.connections.insert(this);
}

Connections::~Connections() {
  const WithoutGil unlocked;
  {
    const std::lock_guard lock(living.mutex);
    living.connections.erase(this);
  }
  try {
    close(/*wait=*/true);
  } catch (const std::exception& error) {
    TORCH_WARN(error.what());
  }
}

void Connections::use_card(int card) {
  int held = -1;
  TORCH_CHECK_VALUE(card_.compare_exchange_strong(held, card) || held == card,
                    "This process group works on ", device_of(held), ", but got a tensor on ",
                    device_of(card), ". Use one card in each process, and select it with torch.",
                    backend.name, ".set_device() before the first collective.");
}

void Connections::check_open() const {
  TORCH_CHECK_WITH(DistBackendError, !closed_, "The process group has been destroyed or aborted.");
  TORCH_CHECK(!backend.forked, "A process group cannot be used in a forked child.");
}

void Connections::open(Route route, int rank, int size) {
  ensure_started(card_);
  const StorePointer store = within(store_, c10::str(route.first, " to ", route.second));
  // Libraries have their own limit on the wait for a late rank. The group's is the one to keep.
  meet(*store, rank, size, timeout_);
  auto channel = std::make_shared<Channel>(
      connect_({store, card_, rank, size, timeout_, route != kAll, settings_}), card_);
  channels_[route] = std::move(channel);
}

std::shared_ptr<Channel> Connections::to_all() {
  const std::lock_guard lock(mutex_);
  check_open();
  if (!reaches_all_) open(kAll, rank_, size_);
  reaches_all_ = true;
  return channels_.at(kAll);
}

std::shared_ptr<Channel> Connections::to_peer(int peer, bool sending) {
  const std::lock_guard lock(mutex_);
  check_open();
  const auto [low, high] = std::minmax(rank_, peer);
  for (const Route& route : {Route(low, high), Route(high, low)}) {
    if (!channels_.contains(route)) open(route, rank_ == high, 2);
  }
  return channels_.at(sending ? Route(rank_, peer) : Route(peer, rank_));
}

void Connections::meet_in_store(std::optional<Milliseconds> timeout) {
  const std::lock_guard lock(mutex_);
  check_open();
  meet(*within(store_, c10::str("barrier ", meetings_++)), rank_, size_,
       timeout.value_or(timeout_));
}

// torch's own prefix recurs when a group is destroyed and made again, and its keys remain.
StorePointer Connections::store_for_split(const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  check_open();
  return within(store_, c10::str("split ", splits_[ranks]++, " of ", c10::Join(",", ranks)));
}

void Connections::set_timeout(Milliseconds timeout) {
  const std::lock_guard lock(mutex_);
  TORCH_CHECK(channels_.empty(), "The timeout cannot change after the group's first collective.");
  timeout_ = timeout;
}

void Connections::close(bool wait) {
  const WithoutGil unlocked;
  decltype(channels_) channels;
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    channels.swap(channels_);
  }
  std::exception_ptr failure;
  for (auto& [route, channel] : channels) {
    if (backend.forked || channel->on_own_thread() || (!wait && channel->busy())) {
      new std::shared_ptr(std::move(channel));  // its thread cannot be joined
    } else if (wait) {
      try {
        channel->drain();
      } catch (...) {
        failure = std::current_exception();
      }
    }
  }
  channels.clear();
  if (failure) std::rethrow_exception(failure);
}

void Connections::close_all() {
  const WithoutGil unlocked;
  const std::lock_guard lock(living.mutex);
  std::exception_ptr failure;
  for (Connections* connections : living.connections) {
    try {
      connections->close(/*wait=*/true);
    } catch (...) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace devicehub::distributed
