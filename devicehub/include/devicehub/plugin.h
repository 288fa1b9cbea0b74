/* The native plugin ABI: plain C, no torch.
 *
 * A plugin's Python hooks hand the core the addresses of up to four tables. Tables and all they
 * point to live as long as the process.
 *
 * Any function may be called from any thread, with or without the GIL. A function that acts on a
 * card is told which; there is no "current device" at this boundary. Unless a comment says
 * otherwise, pointers passed to a function are valid only until it returns.
 */
#ifndef DEVICEHUB_PLUGIN_H
#define DEVICEHUB_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The minor version rises with each addition: a member at the end of a struct, a constant or a
 * table. The major version rises with any other change, and every plugin must then be rebuilt.
 *
 * - A struct that starts with `size` may grow. Set that to sizeof. The core never reads past it,
 *   takes missing optional members for NULL, and ignores members that it does not know.
 * - dh_tensor and dh_packing may grow too: the core makes them, and never in arrays.
 * - dh_table, dh_value and dh_transfer lie inside structs or arrays, so they never change.
 *
 * A table states the version that its plugin needs. The core takes its own major version, up to its
 * own minor version. To run on older cores too, state an older minor version, and use a later
 * member only where the `size` of the core's struct covers it.
 *
 * Minor version 1 added dh_call.modes and, with it, dh_tensor.storage_size. Version 2 added
 * properties, priorities, sharing between processes, dh_membership.settings and
 * dh_collectives_api.name. Version 3 added dh_device_api.stream_exposed. */
#define DH_ABI_MAJOR 1
#define DH_ABI_MINOR 3
#define DH_ABI_VERSION (DH_ABI_MAJOR | DH_ABI_MINOR << 16)

typedef enum dh_status {
  DH_OK = 0,
  DH_DECLINED = 1, /* "not this call", before any side effect; the core takes another route */
  DH_NOT_READY = 2,
  DH_OUT_OF_MEMORY = 3,
  DH_FAILED = 4
} dh_status;

/* The start of every table. */
typedef struct dh_table {
  size_t size; /* of the whole table */
  uint32_t abi_version;
  void* context; /* first argument of the table's functions */
  /* Why this thread's last call into the table declined or failed. The core copies it at once. */
  const char* (*message)(void* context);
} dh_table;

/* ---- Device ---- */

typedef void* dh_stream;
typedef void* dh_event;
typedef void* dh_graph;

typedef struct dh_card_info {
  size_t size;
  char name[128];
  uint64_t total_memory;
} dh_card_info;

#define DH_MAX_PROPERTIES 32

/* The core zeroes it. The numbers become attributes of get_device_properties(): where CUDA has one,
 * use its name, such as "multi_processor_count", "L2_cache_size", "major" or "minor". */
typedef struct dh_card_properties {
  size_t size;
  uint8_t uuid[16]; /* the same in every process */
  int32_t count;
  const char* names[DH_MAX_PROPERTIES]; /* they live as long as the process */
  int64_t values[DH_MAX_PROPERTIES];
} dh_card_properties;

/* A key names memory or an event to other processes. The core zeroes it before it is filled in. */
#define DH_KEY_BYTES 128

typedef struct dh_device_api {
  dh_table table;
  /* These two may come before `start`, and must not spoil a later fork. */
  dh_status (*count)(void* context, int32_t* cards);
  dh_status (*describe)(void* context, int32_t card, dh_card_info* info);
  /* Optional. Once per card, before anything else is done on it. */
  dh_status (*start)(void* context, int32_t card);
  /* Optional. Once, at interpreter exit, when all streams are idle. Nothing is called after it,
   * not even `free` or `release`. */
  void (*shutdown)(void* context);

  /* A device that finishes its work before returning leaves all the rest NULL. */
  dh_status (*stream_create)(void* context, int32_t card, dh_stream* stream); /* never destroyed */
  dh_status (*stream_synchronize)(void* context, int32_t card, dh_stream stream);
  dh_status (*stream_query)(void* context, int32_t card, dh_stream stream); /* or DH_NOT_READY */
  /* The event is one of the same card. The wait binds to its latest record. */
  dh_status (*stream_wait)(void* context, int32_t card, dh_stream stream, dh_event event);
  dh_status (*event_create)(void* context, int32_t card, int32_t timing, dh_event* event);
  void (*event_destroy)(void* context, int32_t card, dh_event event); /* it may be pending */
  dh_status (*event_record)(void* context, int32_t card, dh_event event, dh_stream stream);
  dh_status (*event_synchronize)(void* context, int32_t card, dh_event event);
  dh_status (*event_query)(void* context, int32_t card, dh_event event); /* or DH_NOT_READY */
  dh_status (*event_elapsed)(void* context, int32_t card, dh_event start, dh_event end,
                             double* milliseconds);
  /* Optional, all four or none. Work given to a captured stream, and to streams that wait for its
   * events, is recorded and not run. Meanwhile the core neither waits for nor queries those, but
   * it may allocate, and use other streams. A capture is over even if ending it fails. */
  dh_status (*capture_begin)(void* context, int32_t card, dh_stream stream);
  dh_status (*capture_end)(void* context, int32_t card, dh_stream stream, dh_graph* graph);
  dh_status (*graph_launch)(void* context, int32_t card, dh_graph graph, dh_stream stream);
  void (*graph_destroy)(void* context, int32_t card, dh_graph graph); /* no launch is pending */
  /* Optional. As `describe`, it may come before `start`. */
  dh_status (*properties)(void* context, int32_t card, dh_card_properties* properties);
  /* Optional pair. A lower number is more urgent, and `stream_create` gives 0, which is in range.
   */
  dh_status (*priority_range)(void* context, int32_t card, int32_t* least, int32_t* greatest);
  dh_status (*stream_create_with_priority)(void* context, int32_t card, int32_t priority,
                                           dh_stream* stream);
  /* Optional pair, which may decline: one event for several processes, any of which may record it
   * and wait for it. It is never timed or captured. */
  dh_status (*event_create_shared)(void* context, int32_t card, dh_event* event, void* key);
  dh_status (*event_open_shared)(void* context, int32_t card, const void* key, dh_event* event);
  /* Optional. Once for a stream, before other code is given its handle, or when it came from other
   * code. That code may then add work itself, so the plugin must hold none of its own back. */
  void (*stream_exposed)(void* context, int32_t card, dh_stream stream);
} dh_device_api;

/* ---- Allocator ---- */

typedef enum dh_direction { DH_TO_DEVICE = 0, DH_TO_HOST = 1, DH_ON_DEVICE = 2 } dh_direction;

/* The core asks for large segments, and hands out blocks at multiples of 512 bytes inside them. */
typedef struct dh_allocator_api {
  dh_table table;
  int32_t host_addressable; /* nonzero: the CPU may read and write device memory when it is idle */
  uint32_t padding;         /* bytes that kernels may touch past the end of every block */
  dh_status (*allocate)(void* context, int32_t card, size_t bytes, void** address);
  void (*free)(void* context, int32_t card, void* address); /* no stream still uses it */
  /* Copies after the stream's earlier work. With `blocking` the copy is complete on return.
   * Without, any host side is memory from `allocate_pinned`. */
  dh_status (*copy)(void* context, int32_t card, void* to, const void* from, size_t bytes,
                    dh_direction direction, dh_stream stream, int32_t blocking);
  /* Optional: without it, copies between cards pass through the host. Both cards' streams are idle
   * as far as these bytes go, and the copy is complete on return. It may decline. */
  dh_status (*copy_between_cards)(void* context, int32_t to_card, void* to, int32_t from_card,
                                  const void* from, size_t bytes);
  /* Optional pair: without it, pinned memory is ordinary memory and host copies block. */
  dh_status (*allocate_pinned)(void* context, int32_t card, size_t bytes, void** address);
  void (*free_pinned)(void* context, int32_t card, void* address);
  /* Optional: without it, free memory is the card's total less what the core has reserved. */
  dh_status (*free_memory)(void* context, int32_t card, uint64_t* bytes);
  /* Optional, all three or none. `share` lets other processes open a whole segment, which keeps its
   * address and contents, until it is freed. Asked again, it gives the same key. It may decline. */
  dh_status (*share)(void* context, int32_t card, void* address, size_t bytes, void* key);
  /* A process has a key open once at most, and never its own. Its cards may be numbered otherwise
   * than the owner's. */
  dh_status (*open_shared)(void* context, int32_t card, const void* key, size_t bytes,
                           void** address);
  void (*close_shared)(void* context, int32_t card, const void* key, void* address); /* as `free` */
} dh_allocator_api;

/* ---- Tensors and other arguments ---- */

/* The numbers are torch's, so a dtype without a name here can still be moved by its item size. */
typedef enum dh_dtype {
  DH_UINT8 = 0,
  DH_INT8 = 1,
  DH_INT16 = 2,
  DH_INT32 = 3,
  DH_INT64 = 4,
  DH_FLOAT16 = 5,
  DH_FLOAT32 = 6,
  DH_FLOAT64 = 7,
  DH_COMPLEX32 = 8,
  DH_COMPLEX64 = 9,
  DH_COMPLEX128 = 10,
  DH_BOOL = 11,
  DH_BFLOAT16 = 15,
  DH_UINT16 = 27,
  DH_UINT32 = 28,
  DH_UINT64 = 29,
  DH_DTYPE_LIMIT = 255
} dh_dtype;

#define DH_MAX_PACKED_RANK 16

/* How a storage in one of the plugin's formats is laid out. It stands for a contiguous tensor of
 * `sizes`, and the strides and offsets of its views count in that tensor. */
typedef struct dh_packing {
  int32_t format; /* the plugin's own number */
  dh_dtype dtype;
  int32_t rank;
  int64_t sizes[DH_MAX_PACKED_RANK];
  int32_t storage_rank;
  int64_t storage_sizes[DH_MAX_PACKED_RANK];
  int32_t plain; /* nonzero: the format is only a label on ordinary bytes; kernels never see it */
} dh_packing;

typedef struct dh_tensor {
  dh_dtype dtype;
  int32_t item_size;
  int32_t rank;
  int32_t slot;    /* its storage starts at dh_launch.addresses[slot] */
  int32_t storage; /* tensors of one call share a storage exactly when this number is the same */
  const int64_t* sizes;
  const int64_t* strides;    /* in elements, never negative */
  int64_t offset;            /* in elements */
  const dh_packing* packing; /* NULL in the base format */
  /* The storage holds at least this many elements: all that it holds if the view has gaps or
   * repeats. It exists where dh_call has `modes`. */
  int64_t storage_size;
} dh_tensor;

typedef enum dh_kind {
  DH_NONE = 0, /* also a Generator, Device, Layout or MemoryFormat, and an undefined tensor */
  DH_TENSOR = 1,
  DH_BOOLEAN = 2, /* in `integer` */
  DH_INTEGER = 3, /* a ScalarType argument too, as a dh_dtype */
  DH_REAL = 4,
  DH_COMPLEX = 5,
  DH_STRING = 6,
  DH_LIST = 7
} dh_kind;

typedef struct dh_value {
  dh_kind kind;
  int32_t length; /* of a list */
  union {
    const dh_tensor* tensor;
    int64_t integer;
    double real;
    double complex_parts[2];
    const char* string;
    const struct dh_value* items;
  };
} dh_value;

/* ---- Kernels ---- */

enum {
  DH_DETERMINISTIC = 1 /* torch.use_deterministic_algorithms: equal inputs must give equal bits */
};

/* One call, without addresses. The core has checked it and has settled its outputs. */
typedef struct dh_call {
  size_t size;
  const char* op; /* "aten::add.Tensor" */
  int32_t card;
  /* In schema order, without `out=` arguments. An `int[2]` given as one number is filled out. */
  int32_t argument_count;
  const dh_value* arguments;
  /* One for each return, a tensor or a list of them, DH_NONE where an output mask leaves it out.
   * An operator that only mutates arguments has those as its outputs. Empty where the kernel makes
   * its own. The core never calls a kernel when all outputs are empty of elements. */
  int32_t output_count;
  const dh_value* outputs;
  int32_t slot_count;
  int32_t reused;   /* zero: the plan is run once and released, so keep nothing for later */
  int32_t captured; /* into a graph: decline what must wait for the device, or use `random` */
  uint64_t modes;   /* those that the program has turned on; a plan never runs under others */
} dh_call;

/* One run of a plan. Work goes to `stream`; memory stays valid until the stream has done it. */
typedef struct dh_launch dh_launch;
struct dh_launch {
  size_t size;
  int32_t card;
  dh_stream stream;
  void* const* addresses; /* by slot; NULL for a storage of no bytes */
  /* If one of these fails, return its status at once: the core holds the cause. */
  dh_status (*scratch)(dh_launch* launch, size_t bytes, void** address);
  /* Reads the call's generator, then advances its offset by `increment`, rounded up to 4. */
  dh_status (*random)(dh_launch* launch, uint64_t increment, uint64_t* seed, uint64_t* offset);
  /* For DH_MAKES_OUTPUTS: allocates the next contiguous output, or, given the index of an earlier
   * one, gives that a shape of no more elements and keeps its bytes. Outputs fill the schema's
   * returns in order; a list takes all that the other returns leave. */
  dh_status (*output)(dh_launch* launch, int32_t index, dh_dtype dtype, int32_t rank,
                      const int64_t* sizes, void** address);
  /* The result of an operator that returns a bool or a number. */
  void (*result)(dh_launch* launch, const dh_value* value);
  /* In place of `random` when captured: the device addresses of two int64 that hold the seed and
   * the offset on each replay, and what this call has to add to that offset. */
  dh_status (*random_in_graph)(dh_launch* launch, uint64_t increment, void** seed, void** offset,
                               uint64_t* further_offset);
};

/* What a kernel copes with. The core arranges the rest through temporaries: with no flag, every
 * tensor is contiguous (at any offset), on the card and in the base format, and the inputs of a
 * pointwise operator have the output's shape and the dtype that torch computes in. */
enum {
  DH_TAKES_STRIDES = 1,      /* any strides, 0 among them for inputs */
  DH_TAKES_BROADCAST = 2,    /* pointwise inputs keep their own shapes */
  DH_TAKES_HOST_SCALARS = 4, /* the 2.0 of `a * 2.0` arrives as a number where a tensor is due */
  DH_TAKES_FORMATS = 8,      /* inputs may be packed */
  /* An output may be the very same view as the first argument, as in `a.scatter_(...)`. Pointwise
   * kernels must always allow an output to be the same view as any input. */
  DH_TAKES_IN_PLACE = 16,
  DH_MAKES_OUTPUTS = 32 /* through dh_launch.output; the kernel checks its own arguments */
};

typedef struct dh_kernel {
  size_t size;
  /* Any one variant of the operator. The functional one also serves in-place and `out=` calls. */
  const char* op;
  /* The argument names that the kernel was written for, such as "self other alpha", without `out=`
   * arguments. Activation fails if this torch has others. NULL skips the check. */
  const char* arguments;
  uint32_t flags;
  void* data;
  /* Makes a plan or declines. A call declined with host scalars or packed inputs comes again
   * without them. `call`, and all it points to, stays valid until the plan is released. */
  dh_status (*prepare)(void* context, const struct dh_kernel* kernel, const dh_call* call,
                       void** plan);
  /* A plan is run and released only by the thread that prepared it, on any stream of its card.
   * Its first run may still decline. */
  dh_status (*run)(void* context, void* plan, dh_launch* launch);
  void (*release)(void* context, void* plan); /* optional; its work may still be queued */
} dh_kernel;

typedef struct dh_kernel_api {
  dh_table table;
  size_t count;
  const dh_kernel* const* kernels; /* several for one operator are tried in this order */
} dh_kernel_api;

/* ---- Storage ---- */

/* Moving data into and out of a format is the kernel "devicehub::repack" with the one argument
 * `self`. Argument and output are whole storages of one shape and dtype; exactly one is packed. */
typedef struct dh_storage_api {
  dh_table table;
  /* Given format, dtype, rank and sizes, fills in the rest, or declines. */
  dh_status (*lay_out)(void* context, dh_packing* packing);
} dh_storage_api;

#ifdef __cplusplus
}
#endif
#endif
