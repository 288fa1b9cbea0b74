// HCCL's collectives, each as the parts that a rank sends and receives, with an A2's limits.
#include <algorithm>
#include <utility>

#include "hccl/rounds.h"

namespace emulator::hccl {
namespace {

size_t itemSize(DataType type) {
  constexpr size_t kSizes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
  require(type >= kInt8 && type <= kBfp16, kNotSupported, "an A2 has no data type ", type);
  return kSizes[type];
}

// Elements on the card.
struct Buffer {
  Buffer(const void* start, DataType type)
      : address(static_cast<const char*>(start)), item(itemSize(type)) {
    require(reinterpret_cast<uintptr_t>(start) % item == 0, kBadParameter, start,
            " is not aligned to its data type");
  }

  Part part(uint32_t peer, uint64_t count, uint64_t offset = 0) const {
    require(std::max(count, offset) < uint64_t{1} << 56, kBadParameter, "a count is too large");
    return {peer, address + offset * item, count * item};
  }

  const char* address;
  size_t item;
};

// The same elements for every rank.
std::vector<Part> whole(const Member& member, Buffer buffer, uint64_t count) {
  std::vector<Part> parts;
  for (uint32_t peer = 0; peer < member.size; ++peer) parts.push_back(buffer.part(peer, count));
  return parts;
}

// The next `count` elements for each rank.
std::vector<Part> even(const Member& member, Buffer buffer, uint64_t count) {
  std::vector<Part> parts;
  for (uint32_t peer = 0; peer < member.size; ++peer) {
    parts.push_back(buffer.part(peer, count, peer * count));
  }
  return parts;
}

std::vector<Part> uneven(const Member& member, Buffer buffer, const uint64_t* counts,
                         const uint64_t* offsets) {
  require(counts && offsets, kNull, "the counts or offsets are null");
  std::vector<Part> parts;
  for (uint32_t peer = 0; peer < member.size; ++peer) {
    parts.push_back(buffer.part(peer, counts[peer], offsets[peer]));
  }
  return parts;
}

void reduces(Round& round, DataType type, ReduceOp op) {
  require(type <= kInt64 || type == kBfp16, kNotSupported, "an A2 reduces no data of type ", type);
  require(op >= kSum && op <= kMin, kBadParameter, "there is no reduction ", op);
  require(op != kProd || (type != kInt16 && type != kBfp16), kNotSupported,
          "an A2 has no product for data of type ", type);
  round.terms += text(", reduction ", op, " of type ", type);
  round.reduction = {type, op};
}

void requireApart(const void* from, const void* to) {
  require(from != to || !from, kBadParameter, "the two buffers are the same");
}

// A send and its receive are different calls.
constexpr const char* kPointToPoint = "a message";

// Between HcclGroupStart and HcclGroupEnd a thread's calls wait here. Sends and receives on one
// communicator and stream then go together, so that none waits for another.
struct Held {
  const char* call;
  std::shared_ptr<Member> member;
  Stream* stream;
  Round round;
};
thread_local int group_depth = 0;
thread_local std::vector<Held> held;

void hold(Held next) {
  for (Held& earlier : held) {
    if (earlier.member == next.member && earlier.stream == next.stream &&
        earlier.round.terms == kPointToPoint && next.round.terms == kPointToPoint) {
      std::ranges::copy(next.round.sent, std::back_inserter(earlier.round.sent));
      std::ranges::copy(next.round.received, std::back_inserter(earlier.round.received));
      return;
    }
  }
  held.push_back(std::move(next));
}

template <class Describe>
int collective(const char* call, Communicator* handle, Stream* stream, Describe describe) {
  return hcclApi(call, [&] {
    require(stream, kNull, "the stream is null");
    auto lock = lockRuntime();
    const auto member = Communicator::get(handle).member;
    Stream& queue = currentStream(stream);
    require(queue.card == member->card, kBadParameter, "the communicator belongs to card ",
            member->card->id, ", and the stream to card ", queue.card->id);
    Round round{call};
    describe(*member, round);
    if (group_depth > 0) return hold({call, member, stream, std::move(round)});
    launch(call, member, queue, std::move(round), lock);
  });
}

int pointToPoint(const char* call, bool sends, void* address, uint64_t count, DataType type,
                 uint32_t peer, Communicator* handle, Stream* stream) {
  return collective(call, handle, stream, [&](const Member& member, Round& round) {
    require(peer != member.rank, kBadParameter, "the peer is this rank");
    round.terms = kPointToPoint;
    (sends ? round.sent : round.received).push_back(Buffer(address, type).part(peer, count));
  });
}

}  // namespace

struct BatchItem {
  int32_t receives;
  void* address;
  uint64_t count;
  DataType type;
  uint32_t peer;
};

ACL_API int HcclGroupStart() {
  return hcclApi(__func__, [] { ++group_depth; });
}

ACL_API int HcclGroupEnd() {
  return hcclApi(__func__, [] {
    require(group_depth > 0, kNotSupported, "no group was started");
    if (--group_depth > 0) return;
    auto lock = lockRuntime();
    for (auto& [call, member, stream, round] : std::exchange(held, {})) {
      launch(call, member, currentStream(stream), std::move(round), lock);
    }
  });
}

ACL_API int HcclAllReduce(void* from, void* to, uint64_t count, DataType type, ReduceOp op,
                          Communicator* handle, Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    reduces(round, type, op);
    round.sent = whole(member, {from, type}, count);
    round.received = whole(member, {to, type}, count);
  });
}

ACL_API int HcclReduce(void* from, void* to, uint64_t count, DataType type, ReduceOp op,
                       uint32_t root, Communicator* handle, Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    reduces(round, type, op);
    require(to || count == 0, kNull, "the output is null");
    round.sent = {Buffer(from, type).part(root, count)};
    if (member.rank == root) round.received = whole(member, {to, type}, count);
  });
}

ACL_API int HcclReduceScatter(void* from, void* to, uint64_t count, DataType type, ReduceOp op,
                              Communicator* handle, Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    reduces(round, type, op);
    round.sent = even(member, {from, type}, count);
    round.received = whole(member, {to, type}, count);
  });
}

ACL_API int HcclReduceScatterV(void* from, const uint64_t* counts, const uint64_t* offsets,
                               void* to, uint64_t count, DataType type, ReduceOp op,
                               Communicator* handle, Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    require(op != kProd && type != kInt64, kNotSupported,
            "for uneven parts, an A2 has no product and no int64");
    requireApart(from, to);
    reduces(round, type, op);
    round.sent = uneven(member, {from, type}, counts, offsets);
    round.received = whole(member, {to, type}, count);
  });
}

ACL_API int HcclBroadcast(void* address, uint64_t count, DataType type, uint32_t root,
                          Communicator* handle, Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    if (member.rank == root) {
      round.sent = whole(member, {address, type}, count);
      round.sent.erase(round.sent.begin() + root);
    } else {
      round.received = {Buffer(address, type).part(root, count)};
    }
  });
}

ACL_API int HcclAllGather(void* from, void* to, uint64_t count, DataType type, Communicator* handle,
                          Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    round.sent = whole(member, {from, type}, count);
    round.received = even(member, {to, type}, count);
  });
}

ACL_API int HcclAllGatherV(void* from, uint64_t count, void* to, const uint64_t* counts,
                           const uint64_t* offsets, DataType type, Communicator* handle,
                           Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    round.sent = whole(member, {from, type}, count);
    round.received = uneven(member, {to, type}, counts, offsets);
  });
}

ACL_API int HcclScatter(void* from, void* to, uint64_t count, DataType type, uint32_t root,
                        Communicator* handle, Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    if (member.rank == root) round.sent = even(member, {from, type}, count);
    round.received = {Buffer(to, type).part(root, count)};
  });
}

ACL_API int HcclAlltoAll(const void* from, uint64_t sent, DataType sent_type, const void* to,
                         uint64_t received, DataType received_type, Communicator* handle,
                         Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    require(sent == received && sent_type == received_type, kBadParameter,
            "the two sides differ in count or type");
    requireApart(from, to);
    round.sent = even(member, {from, sent_type}, sent);
    round.received = even(member, {to, received_type}, received);
  });
}

ACL_API int HcclAlltoAllV(const void* from, const uint64_t* sent, const uint64_t* sent_offsets,
                          DataType sent_type, const void* to, const uint64_t* received,
                          const uint64_t* received_offsets, DataType received_type,
                          Communicator* handle, Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member& member, Round& round) {
    requireApart(from, to);
    round.sent = uneven(member, {from, sent_type}, sent, sent_offsets);
    round.received = uneven(member, {to, received_type}, received, received_offsets);
  });
}

ACL_API int HcclSend(void* address, uint64_t count, DataType type, uint32_t peer,
                     Communicator* handle, Stream* stream) {
  return pointToPoint(__func__, true, address, count, type, peer, handle, stream);
}

ACL_API int HcclRecv(void* address, uint64_t count, DataType type, uint32_t peer,
                     Communicator* handle, Stream* stream) {
  return pointToPoint(__func__, false, address, count, type, peer, handle, stream);
}

ACL_API int HcclBatchSendRecv(const BatchItem* items, uint32_t count, Communicator* handle,
                              Stream* stream) {
  return collective(__func__, handle, stream, [&](const Member&, Round& round) {
    require(items, kNull, "the items are null");
    round.terms = kPointToPoint;
    for (const BatchItem& item : std::span(items, count)) {
      require(item.receives == 0 || item.receives == 1, kBadParameter, "an item has no direction");
      (item.receives ? round.received : round.sent)
          .push_back(Buffer(item.address, item.type).part(item.peer, item.count));
    }
  });
}

}  // namespace emulator::hccl
