#include "hccl/communicator.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "hccl/threads.h"

namespace emulator::hccl {
namespace {

constexpr size_t kRootInfoBytes = 4108, kNameBytes = 128;
constexpr std::string_view kRootInfoMark = "emulated HCCL ";
constexpr int kDefaultTimeoutSeconds = 1836;

// The start of HcclCommConfig, as far as the last member that has an effect here.
struct Config {
  size_t size;
  uint32_t magic, version;
  uint64_t reserved;
  uint32_t buffer_megabytes, deterministic;
  char name[kNameBytes];
  char others[153];
  int32_t timeout_seconds;
};
constexpr uint32_t kMagic = 0xf0f0f0f0;
// Each member has a number; those below this one are known.
constexpr uint32_t kCapability = 9;

std::chrono::milliseconds timeoutOf(const Config* config) {
  const char* variable = std::getenv("HCCL_EXEC_TIMEOUT");
  int seconds = variable ? std::atoi(variable) : kDefaultTimeoutSeconds;
  if (config && config->size >= sizeof(Config) && config->timeout_seconds != -1) {
    seconds = config->timeout_seconds;
  }
  require(seconds >= 0, kBadParameter, "the timeout is negative");
  // Gloo has no way to wait for ever, which is what 0 asks for.
  return seconds ? std::chrono::seconds(seconds) : std::chrono::seconds(std::chrono::years(1));
}

void create(uint32_t size, const char* root_info, uint32_t rank, const Config* config,
            Communicator** handle) {
  require(root_info && handle, kNull, "an argument is null");
  require(rank < size, kBadParameter, "rank ", rank, " is not one of ", size);
  const std::string_view info(root_info, strnlen(root_info, kRootInfoBytes));
  require(info.starts_with(kRootInfoMark), kBadParameter, "HcclGetRootInfo did not make this info");
  const std::string invitation(info.substr(kRootInfoMark.size()));

  const auto member = std::make_shared<Member>();
  member->card = &currentDevice();
  member->rank = rank;
  member->size = size;
  member->timeout = timeoutOf(config);
  const bool named = config && config->size >= offsetof(Config, others) && config->name[0];
  member->name = named ? std::string(config->name, strnlen(config->name, kNameBytes)) : invitation;
  member->wire = join(invitation, rank, size, member->card->id);
  *handle = Communicator::create();
  (*handle)->member = member;
}

}  // namespace

ACL_API int HcclGetRootInfo(char* root_info) {
  return hcclApi(__func__, [&] {
    require(root_info, kNull, "the root info is null");
    currentDevice();
    std::strncpy(root_info, text(kRootInfoMark, invite()).c_str(), kRootInfoBytes - 1);
  });
}

ACL_API int HcclCommInitRootInfo(uint32_t size, const char* root_info, uint32_t rank,
                                 Communicator** handle) {
  return hcclApi(__func__, [&] { create(size, root_info, rank, nullptr, handle); });
}

ACL_API int HcclCommInitRootInfoConfig(uint32_t size, const char* root_info, uint32_t rank,
                                       const Config* config, Communicator** handle) {
  return hcclApi(__func__, [&] {
    require(config, kNull, "the configuration is null");
    require(config->magic == kMagic, kBadParameter, "the configuration was not initialised");
    require(config->buffer_megabytes > 0, kBadParameter, "the buffer size is 0");
    create(size, root_info, rank, config, handle);
  });
}

// torch_npu broadcasts a tensor to several cards of one process with these.
ACL_API int HcclCommInitAll(uint32_t size, const int32_t* cards, Communicator** handles) {
  return hcclApi(__func__, [&] {
    require(cards && handles, kNull, "an argument is null");
    require(size > 0, kBadParameter, "there is no card");
    const auto lock = lockRuntime();
    const std::chrono::milliseconds timeout = timeoutOf(nullptr);
    for (const int32_t id : std::span(cards, size)) {
      device(id);
      require(std::count(cards, cards + size, id) == 1, kBadParameter, "card ", id, " is repeated");
    }
    const auto wires = connectThreads(size);
    for (uint32_t rank = 0; rank < size; ++rank) {
      const std::string name = text("cards from ", cards[0]);
      handles[rank] = Communicator::create();
      handles[rank]->member.reset(
          new Member{wires[rank], &device(cards[rank]), rank, size, timeout, name, true});
    }
  });
}

// Waits for no stream: work that is still queued fails.
ACL_API int HcclCommDestroy(Communicator* handle) {
  return hcclApi(__func__, [&] {
    Communicator::get(handle).member->destroyed = true;
    const auto lock = lockRuntime();
    handle->member = nullptr;
    handle->destroy();
  });
}

ACL_API int HcclGetCommAsyncError(Communicator* handle, int32_t* code) {
  const Member* failed = nullptr;
  const int status = hcclApi(__func__, [&] {
    const Member& member = *Communicator::get(handle).member;
    if ((pointee(code) = member.failure_code)) failed = &member;
  });
  // Leaves the cause for aclGetRecentErrMsg.
  if (failed) reported("HCCL", [&] { fail(failed->failure_code, failed->failure); });
  return status;
}

ACL_API uint32_t HcclGetCommConfigCapability() { return kCapability; }

ACL_API int HcclGetCommName(Communicator* handle, char* name) {
  return hcclApi(__func__, [&] {
    std::snprintf(&pointee(name), kNameBytes, "%s", Communicator::get(handle).member->name.c_str());
  });
}

// The one option asks for determinism. Reductions here always go in rank order.
ACL_API int HcclSetConfig(int32_t option, int32_t /*value*/) {
  return hcclApi(__func__, [&] { require(option == 0, kNotSupported, "no option ", option); });
}

}  // namespace emulator::hccl
