#include "hccl/threads.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <stdexcept>

namespace emulator::hccl {
namespace {

struct Mailboxes {
  std::mutex mutex;
  std::condition_variable posted;
  // By sender and receiver.
  std::map<std::pair<uint32_t, uint32_t>, std::deque<std::string>> letters;
};

class ThreadWire final : public Wire {
 public:
  ThreadWire(std::shared_ptr<Mailboxes> mail, uint32_t rank)
      : mail_(std::move(mail)), rank_(rank) {}

  void carry(std::span<const Message> messages, std::chrono::milliseconds timeout) override {
    std::unique_lock lock(mail_->mutex);
    for (const auto& [peer, sent, bytes] : messages) {
      if (sent) mail_->letters[{rank_, peer}].emplace_back(bytes.begin(), bytes.end());
    }
    mail_->posted.notify_all();
    for (const auto& [peer, sent, bytes] : messages) {
      if (sent) continue;
      auto& box = mail_->letters[{peer, rank_}];
      if (!mail_->posted.wait_for(lock, timeout, [&] { return !box.empty(); })) {
        throw std::runtime_error("Timed out waiting for rank " + std::to_string(peer) +
                                 ": after HcclCommInitAll, each rank needs a thread of its own");
      }
      box.front().copy(bytes.data(), bytes.size());
      box.pop_front();
    }
  }

 private:
  std::shared_ptr<Mailboxes> mail_;
  uint32_t rank_;
};

}  // namespace

std::vector<std::shared_ptr<Wire>> connectThreads(uint32_t size) {
  const auto mail = std::make_shared<Mailboxes>();
  std::vector<std::shared_ptr<Wire>> ends;
  for (uint32_t rank = 0; rank < size; ++rank) {
    ends.push_back(std::make_shared<ThreadWire>(mail, rank));
  }
  return ends;
}

}  // namespace emulator::hccl
