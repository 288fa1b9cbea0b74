// Cards, and the context that ties each thread to one of them.
#pragma once

#include <bitset>
#include <mutex>
#include <vector>

#include "runtime/api.h"

namespace emulator {

constexpr int kMostCards = 16;

struct Stream;

// A card has one context, so this is also what an aclrtContext points to.
struct Device {
  int id = 0;
  int users = 0;
  uint64_t allocated = 0;
  std::bitset<kMostCards> peers;
  Stream* default_stream = nullptr;
  std::vector<Stream*> streams;
  // A graph holds a stream of its own for each that it captured, until it is destroyed.
  size_t streams_of_graphs = 0;
  // Those of the Ex kind do not count: they hold a number only from a recording until it happens.
  size_t events = 0;
  std::atomic<bool> lost = false;

  void requireReachable() const;
};

// Guards cards, streams, events and allocations. It is held while queued work runs.
[[nodiscard]] std::unique_lock<std::mutex> lockRuntime();
// For a thread that holds that lock, and waits for another.
void sleepUnlocked(std::chrono::milliseconds time);

Device& device(int id);
Device& currentDevice();
// A card's number among all cards, which is the same in processes that see different ones.
int physicalId(int id);
bool hasPeer(const Device& card, int physical_id);

// For fault injection. The first throws as every later use of the card will.
void loseCurrentCard();
void recoverCards();

}  // namespace emulator
