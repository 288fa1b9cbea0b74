// The collectives table, on HCCL.
#include <devicehub/collectives.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <mutex>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "cann.h"
#include "collectives/hccl.h"
#include "device.h"
#include "errors.h"

namespace npu {
namespace {

using hccl::DataType;

// A tenth of HCCL's default, since a rank may have two such communicators for each peer.
constexpr uint32_t kPairBufferMegabytes = 20;

struct Member {
  hccl::Comm comm;
  int32_t card;
  int32_t rank_count;
  char name[sizeof(hccl::Config::name)] = {};
};

const hccl::Functions& library() {
  static const hccl::Functions functions{open_installed_library("libhccl.so")};
  return functions;
}

void check_hccl(hccl::Result result, const char* call) {
  if (result != hccl::Result::kSuccess) stop_for_cann(DH_FAILED, static_cast<int>(result), call);
}

// HCCL has its own switch for the order of a reduction, which follows that of the kernels.
void follow_determinism() {
  static std::atomic<bool> deterministic = false;
  if (const bool wanted = is_deterministic(); wanted != deterministic) {
    check_hccl(library().HcclSetConfig(hccl::Option::kDeterministic, {wanted}), "HcclSetConfig");
    deterministic = wanted;
  }
}

// HCCL takes one launch at a time, across all communicators.
template <class Body>
dh_status launch(dh_communicator handle, const char* call, Body body) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Member& member = *static_cast<Member*>(handle);
  return on_card(member.card, [&] {
    follow_determinism();
    check_hccl(body(member), call);
  });
}

dh_status invite(void*, int32_t card, void* invitation) {
  return on_card(card, [&] {
    check_hccl(library().HcclGetRootInfo(static_cast<hccl::RootInfo*>(invitation)),
               "HcclGetRootInfo");
  });
}

// The keys of torch_npu's hccl_config. process_group.py has checked the values.
void configure(hccl::Config& config, std::string_view key, const char* value) {
  const auto number = [&](std::string_view name, auto& member) {
    if (key == name) member = std::strtoull(value, nullptr, 10);
  };
  const auto text = [&](std::string_view name, auto& member) {
    if (key == name) std::strncpy(member, value, sizeof member - 1);
  };
  number("hccl_buffer_size", config.buffer_megabytes);
  number("hccl_exec_timeout", config.timeout_seconds);
  number("hccl_job_id", config.job);
  number("hccl_op_expansion_mode", config.expansion_mode);
  number("hccl_sdma_qos", config.quality_of_service);
  number("hccl_world_rank_id", config.world_rank);
  number("qos_service_level", config.service_level);
  number("qos_traffic_class", config.traffic_class);
  text("group_name", config.user_id);
  text("hccl_algo", config.algorithm);
  text("hccl_buffer_name", config.buffer_name);
  text("hccl_retry_enable", config.retry);
  text("hccl_retry_params", config.retry_parameters);
}

dh_status join(void*, const dh_membership* membership, dh_communicator* handle) {
  return on_card(membership->card, [&] {
    follow_determinism();
    hccl::Config config;
    if (!std::getenv("HCCL_EXEC_TIMEOUT")) {
      config.timeout_seconds = std::clamp<int64_t>((membership->timeout_milliseconds + 999) / 1000,
                                                   1, std::numeric_limits<int32_t>::max());
    }
    for (auto setting = membership->settings; *setting; setting += 2)
      configure(config, setting[0], setting[1]);
    if (membership->pair) {
      config.buffer_megabytes = kPairBufferMegabytes;
      config.buffer_name[0] = 0;
    }
    Member member{nullptr, membership->card, membership->rank_count};
    check_hccl(
        library().HcclCommInitRootInfoConfig(
            membership->rank_count, static_cast<const hccl::RootInfo*>(membership->invitation),
            membership->rank, &config, &member.comm),
        "HcclCommInitRootInfoConfig");
    check_hccl(library().HcclGetCommName(member.comm, member.name), "HcclGetCommName");
    *handle = new Member(member);
  });
}

const char* name_of(void*, dh_communicator handle) { return static_cast<Member*>(handle)->name; }

void leave(void*, dh_communicator handle) {
  const Member* member = static_cast<Member*>(handle);
  on_card(member->card,
          [&] { check_hccl(library().HcclCommDestroy(member->comm), "HcclCommDestroy"); });
  delete member;
}

dh_status check_earlier_work(void*, dh_communicator handle) {
  const Member& member = *static_cast<Member*>(handle);
  return on_card(member.card, [&] {
    hccl::Result earlier{};
    check_hccl(library().HcclGetCommAsyncError(member.comm, &earlier), "HcclGetCommAsyncError");
    check_hccl(earlier, "HCCL");
  });
}

dh_status broadcast(void*, dh_communicator handle, void* address, uint64_t bytes, int32_t root,
                    dh_stream stream) {
  return launch(handle, "HcclBroadcast", [&](const Member& member) {
    return library().HcclBroadcast(address, bytes, DataType::kUint8, root, member.comm, stream);
  });
}

dh_status all_gather(void*, dh_communicator handle, const void* from, void* to, uint64_t bytes,
                     dh_stream stream) {
  return launch(handle, "HcclAllGather", [&](const Member& member) {
    return library().HcclAllGather(const_cast<void*>(from), to, bytes, DataType::kUint8,
                                   member.comm, stream);
  });
}

dh_status exchange(void*, dh_communicator handle, const dh_transfer* transfers, size_t count,
                   dh_stream stream) {
  return launch(handle, "HcclBatchSendRecv", [&](const Member& member) {
    std::vector<hccl::Transfer> items;
    for (const auto& [address, bytes, peer, sends] : std::span(transfers, count)) {
      items.push_back({sends ? hccl::Direction::kSend : hccl::Direction::kRecv, address, bytes,
                       DataType::kUint8, static_cast<uint32_t>(peer)});
    }
    return library().HcclBatchSendRecv(items.data(), items.size(), member.comm, stream);
  });
}

dh_status all_to_all(void*, dh_communicator handle, const void* from, const uint64_t* sent,
                     void* to, const uint64_t* received, dh_stream stream) {
  return launch(handle, "HcclAlltoAllV", [&](const Member& member) {
    const auto offsets = [&](const uint64_t* bytes) {
      std::vector<uint64_t> starts(member.rank_count);
      std::exclusive_scan(bytes, bytes + member.rank_count, starts.begin(), uint64_t{0});
      return starts;
    };
    return library().HcclAlltoAllV(from, sent, offsets(sent).data(), DataType::kUint8, to, received,
                                   offsets(received).data(), DataType::kUint8, member.comm, stream);
  });
}

// What an A2 reduces.
struct Reducible {
  dh_dtype dtype;
  DataType type;
  bool multiplies;
};
constexpr Reducible kReducible[] = {
    {DH_INT8, DataType::kInt8, true},       {DH_INT16, DataType::kInt16, false},
    {DH_INT32, DataType::kInt32, true},     {DH_INT64, DataType::kInt64, true},
    {DH_FLOAT16, DataType::kFp16, true},    {DH_FLOAT32, DataType::kFp32, true},
    {DH_BFLOAT16, DataType::kBfp16, false},
};

// `function` is a member of hccl::Functions; `root` is there for HcclReduce alone.
template <class Function, class... Root>
dh_status launch_reduction(const char* call, Function function, dh_communicator handle,
                           const dh_reduction& reduction, dh_stream stream, Root... root) {
  using enum hccl::ReduceOp;
  constexpr hccl::ReduceOp kOps[] = {kSum, kProd, kMin, kMax};
  return launch(handle, call, [&](const Member& member) {
    const Reducible* found = std::ranges::find(kReducible, reduction.dtype, &Reducible::dtype);
    decline_if(found == std::end(kReducible) || (reduction.op == DH_PRODUCT && !found->multiplies),
               "HCCL has no such reduction for this dtype");
    return (library().*function)(const_cast<void*>(reduction.from), reduction.to, reduction.count,
                                 found->type, kOps[reduction.op], root..., member.comm, stream);
  });
}

dh_status all_reduce(void*, dh_communicator handle, const dh_reduction* reduction,
                     dh_stream stream) {
  return launch_reduction("HcclAllReduce", &hccl::Functions::HcclAllReduce, handle, *reduction,
                          stream);
}

dh_status reduce(void*, dh_communicator handle, const dh_reduction* reduction, dh_stream stream) {
  return launch_reduction("HcclReduce", &hccl::Functions::HcclReduce, handle, *reduction, stream,
                          reduction->root);
}

dh_status reduce_scatter(void*, dh_communicator handle, const dh_reduction* reduction,
                         dh_stream stream) {
  return launch_reduction("HcclReduceScatter", &hccl::Functions::HcclReduceScatter, handle,
                          *reduction, stream);
}

}  // namespace

NPU_EXPORT const dh_collectives_api devicehub_npu_collectives = {
    .table = {sizeof(dh_collectives_api), DH_ABI_VERSION, nullptr, message},
    .invitation_bytes = sizeof(hccl::RootInfo),
    .invite = invite,
    .join = join,
    .leave = leave,
    .check = check_earlier_work,
    .broadcast = broadcast,
    .all_gather = all_gather,
    .exchange = exchange,
    .all_reduce = all_reduce,
    .reduce = reduce,
    .reduce_scatter = reduce_scatter,
    .all_to_all = all_to_all,
    .name = name_of,
};

}  // namespace npu
