/* The optional table behind the hook devicehub_collectives. The rules and the version of
 * plugin.h apply.
 *
 * These are a communication library's primitives; the core makes all of torch.distributed from
 * them. Buffers are contiguous device memory that is never empty, aligned to its element type, and
 * valid until the stream has done the work. The core gives a communicator one call at a time,
 * always with the same stream, and no call waits for its work.
 */
#ifndef DEVICEHUB_COLLECTIVES_H
#define DEVICEHUB_COLLECTIVES_H

#include <devicehub/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef void* dh_communicator;

typedef struct dh_membership {
  size_t size;
  int32_t card;
  int32_t rank;
  int32_t rank_count;
  const void* invitation; /* what `invite` wrote on rank 0 */
  /* Work that has waited this long for another rank must fail, and `check` must then say so. */
  int64_t timeout_milliseconds;
  int32_t pair; /* nonzero: two ranks that will only call `exchange`, so small buffers will do */
  /* Since minor version 2. From the group's options: a name, its value, and so on until NULL. */
  const char* const* settings;
} dh_membership;

typedef enum dh_reduce_op { DH_SUM = 0, DH_PRODUCT = 1, DH_MIN = 2, DH_MAX = 3 } dh_reduce_op;

/* `to` may be `from`, or in `reduce_scatter` this rank's part of it. */
typedef struct dh_reduction {
  size_t size;
  const void* from;
  void* to;
  uint64_t count; /* elements in `to` */
  dh_dtype dtype;
  dh_reduce_op op;
  int32_t root; /* for `reduce`; on the other ranks `to` is scratch */
} dh_reduction;

typedef struct dh_transfer {
  void* address;
  uint64_t bytes;
  int32_t peer; /* never this rank */
  int32_t sends;
} dh_transfer;

typedef struct dh_collectives_api {
  dh_table table;
  size_t invitation_bytes;
  /* On rank 0. The core carries the invitation to the other ranks. */
  dh_status (*invite)(void* context, int32_t card, void* invitation);
  /* All ranks call this at about the same time, and it may wait for them. */
  dh_status (*join)(void* context, const dh_membership* membership, dh_communicator* communicator);
  /* Its stream is idle, unless the communicator has failed or is being aborted. */
  void (*leave)(void* context, dh_communicator communicator);
  /* Fails if any earlier work has. The core asks whenever the host has waited for the device, from
   * any thread, so it must not block. */
  dh_status (*check)(void* context, dh_communicator communicator);

  dh_status (*broadcast)(void* context, dh_communicator communicator, void* address, uint64_t bytes,
                         int32_t root, dh_stream stream);
  /* `bytes` from each rank. `from` may be this rank's part of `to`. */
  dh_status (*all_gather)(void* context, dh_communicator communicator, const void* from, void* to,
                          uint64_t bytes, dh_stream stream);
  /* Sends and receives, none of which waits for another. Those of two ranks match in order. */
  dh_status (*exchange)(void* context, dh_communicator communicator, const dh_transfer* transfers,
                        size_t count, dh_stream stream);

  /* The rest are optional, and may decline as long as every rank does. The core then moves the
   * data with the functions above, and reduces it with the device's kernels. */
  dh_status (*all_reduce)(void* context, dh_communicator communicator,
                          const dh_reduction* reduction, dh_stream stream);
  dh_status (*reduce)(void* context, dh_communicator communicator, const dh_reduction* reduction,
                      dh_stream stream);
  dh_status (*reduce_scatter)(void* context, dh_communicator communicator,
                              const dh_reduction* reduction, dh_stream stream);
  /* Each rank's bytes follow those of the rank before; any may be 0. The buffers are apart. */
  dh_status (*all_to_all)(void* context, dh_communicator communicator, const void* from,
                          const uint64_t* sent_bytes, void* to, const uint64_t* received_bytes,
                          dh_stream stream);
  /* Optional, and since minor version 2. The library's name for it, valid until it is left. */
  const char* (*name)(void* context, dh_communicator communicator);
} dh_collectives_api;

#ifdef __cplusplus
}
#endif
#endif
