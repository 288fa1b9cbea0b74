// The channels of one process group, each made when it is first needed.
#pragma once

#include <map>

#include "distributed/channel.h"

namespace devicehub::distributed {

class Connections {
 public:
  Connections(Connect connect, StorePointer store, int rank, int size, Milliseconds timeout,
              Settings settings);
  ~Connections();

  // Ties the group to the first card that it is given, and refuses any other.
  void use_card(int card);
  std::optional<int> card() const { return card_ < 0 ? std::nullopt : std::optional<int>(card_); }

  // The first call needs every rank.
  std::shared_ptr<Channel> to_all();
  bool reaches_all() const { return reaches_all_; }
  // The first call for a peer needs only that peer. In the channel, the lower rank is rank 0. Each
  // direction has its own, so that two ranks may both send before they receive.
  std::shared_ptr<Channel> to_peer(int peer, bool sending);

  // A barrier that needs no card.
  void meet_in_store(std::optional<Milliseconds> timeout);

  // For a group that is split from this one.
  const Connect& connect() const { return connect_; }
  StorePointer store_for_split(const std::vector<int>& ranks);

  void set_timeout(Milliseconds timeout);
  void close(bool wait);
  static void close_all();

 private:
  using Route = std::pair<int, int>;  // from and to
  static constexpr Route kAll{-1, -1};

  void open(Route route, int rank, int size);
  void check_open() const;

  const Connect connect_;
  const StorePointer store_;
  const int rank_;
  const int size_;
  const Settings settings_;
  std::atomic<int> card_ = -1;
  std::atomic<bool> reaches_all_ = false;

  std::mutex mutex_;
  Milliseconds timeout_;
  std::map<Route, std::shared_ptr<Channel>> channels_;
  int meetings_ = 0;
  std::map<std::vector<int>, int> splits_;
  bool closed_ = false;
};

}  // namespace devicehub::distributed
