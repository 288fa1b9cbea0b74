// The part of HCCL's C interface that the plugin calls, bound at run time.
#pragma once

#include "acl.h"

namespace npu::hccl {

enum class Result : int32_t { kSuccess = 0 };

enum class DataType : int32_t {
  kInt8 = 0,
  kInt16 = 1,
  kInt32 = 2,
  kFp16 = 3,
  kFp32 = 4,
  kInt64 = 5,
  kUint8 = 7,
  kBfp16 = 11,
};

enum class ReduceOp : int32_t { kSum = 0, kProd = 1, kMax = 2, kMin = 3 };
enum class Direction : int32_t { kSend = 0, kRecv = 1 };

using Comm = void*;

struct RootInfo {
  char bytes[4108];
};

struct Transfer {
  Direction direction;
  void* address;
  uint64_t count;
  DataType type;
  uint32_t peer;
};

constexpr uint32_t kUnset = 0xffffffff;

// Version 10. Members left unset follow HCCL's environment variables.
struct Config {
  size_t size = sizeof(Config);
  uint32_t magic = 0xf0f0f0f0;
  uint32_t version = 10;
  uint64_t reserved = 0;
  uint32_t buffer_megabytes = kUnset;
  uint32_t deterministic = kUnset;
  char name[128] = {};
  char user_id[128] = {};
  uint32_t expansion_mode = 0;
  uint32_t traffic_class = kUnset;
  uint32_t service_level = kUnset;
  uint32_t world_rank = 0;
  uint64_t job = 0;
  uint8_t graph_zero_copy = 0;
  int32_t timeout_seconds = -1;
  char algorithm[1600] = {};
  char retry[50] = {};
  char retry_parameters[128] = {};
  char buffer_name[128] = {};
  uint32_t quality_of_service = kUnset;
  uint64_t symmetric_gigabytes = 16;
};

enum class Option : int32_t { kDeterministic = 0 };
union OptionValue {
  int32_t value;
};

struct Functions : acl::Library {
  Result (*HcclGetRootInfo)(RootInfo*) = need("HcclGetRootInfo");
  Result (*HcclCommInitRootInfoConfig)(uint32_t, const RootInfo*, uint32_t, const Config*,
                                       Comm*) = need("HcclCommInitRootInfoConfig");
  Result (*HcclSetConfig)(Option, OptionValue) = need("HcclSetConfig");
  Result (*HcclCommDestroy)(Comm) = need("HcclCommDestroy");
  Result (*HcclGetCommName)(Comm, char*) = need("HcclGetCommName");
  Result (*HcclGetCommAsyncError)(Comm, Result*) = need("HcclGetCommAsyncError");

  Result (*HcclBroadcast)(void*, uint64_t, DataType, uint32_t, Comm,
                          acl::Stream) = need("HcclBroadcast");
  Result (*HcclAllGather)(void*, void*, uint64_t, DataType, Comm,
                          acl::Stream) = need("HcclAllGather");
  Result (*HcclBatchSendRecv)(Transfer*, uint32_t, Comm, acl::Stream) = need("HcclBatchSendRecv");
  Result (*HcclAllReduce)(void*, void*, uint64_t, DataType, ReduceOp, Comm,
                          acl::Stream) = need("HcclAllReduce");
  Result (*HcclReduce)(void*, void*, uint64_t, DataType, ReduceOp, uint32_t, Comm,
                       acl::Stream) = need("HcclReduce");
  Result (*HcclReduceScatter)(void*, void*, uint64_t, DataType, ReduceOp, Comm,
                              acl::Stream) = need("HcclReduceScatter");
  Result (*HcclAlltoAllV)(const void*, const void*, const void*, DataType, const void*, const void*,
                          const void*, DataType, Comm, acl::Stream) = need("HcclAlltoAllV");
};

}  // namespace npu::hccl
