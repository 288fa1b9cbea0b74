/* One kernel is built at a time. programs.py selects it, and defines the types IN and OUT, and
 * VALUE, which differs from OUT for bool. All kernels take the same arguments. */
#define MAX_RANK 8
enum { BAD_INDEX = 1, DIVISION_BY_ZERO = 2 };

/* Operands 0 to 3 are out, a, b and c. They have one shape, and each its own strides. */
typedef struct {
  long start[4]; /* in bytes; for an operand without a buffer, its value */
  long items, rank, size[MAX_RANK], stride[4][MAX_RANK];
  long number[3]; /* each kernel's own */
} Call;

/* Where each operand has the i-th element of the shape. */
static long4 locate(const Call* call, long i) {
  long4 at = 0;
  for (int dim = call->rank - 1; dim >= 0; --dim) {
    const long rest = dim ? i / call->size[dim] : 0;
    at += (i - rest * call->size[dim]) * (long4)(call->stride[0][dim], call->stride[1][dim],
                                                 call->stride[2][dim], call->stride[3][dim]);
    i = rest;
  }
  return at;
}

static IN load(global const char* buffer, long start, long at) {
  const union { long bits; IN value; } number = {start};
  return buffer ? ((global const IN*)(buffer + start))[at] : number.value;
}

static long floor_divide(long a, long b, global int* fault) {
  if (b == 0) return *fault = DIVISION_BY_ZERO;
  return b == -1 ? -(ulong)a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static long truncated_remainder(long a, long b, global int* fault) {
  if (b == 0) return *fault = DIVISION_BY_ZERO;
  return b == -1 ? 0 : a % b;
}

static ulong mix_bits(ulong x) { /* SplitMix64's finaliser */
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9UL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebUL;
  return x ^ x >> 31;
}

static float uniform(float from, float to, ulong seed, ulong counter) {
  const ulong bits = mix_bits(mix_bits(seed) + (counter + 1) * 0x9e3779b97f4a7c15UL);
  const float value = from + (to - from) * ((bits >> 40) * 0x1p-24f);
  return value < to ? value : from;
}

static bool comes_before(IN a, IN b, bool descending) { /* NaN is the largest */
  return descending ? b < a || (a != a && b == b) : a < b || (b != b && a == a);
}

kernel void run(global char* out_buffer, global char* a_buffer, global char* b_buffer,
                global char* c_buffer, global int* fault, const Call call) {
  const long i = get_global_id(0);
  if (i >= call.items) return;
  global OUT* out = (global OUT*)(out_buffer + call.start[0]);
  const long* number = call.number;

#if defined(POINTWISE) || defined(WHERE)
  const long4 at = locate(&call, i);
  const IN a = load(a_buffer, call.start[1], at.s1), b = load(b_buffer, call.start[2], at.s2);
#ifdef WHERE
  out[at.s0] = c_buffer[call.start[3] + at.s3] ? a : b;
#else
  const IN c = load(c_buffer, call.start[3], at.s3);
  out[at.s0] = (VALUE)(POINTWISE);
#endif

#elif defined(REDUCE) /* the shape is rows of `length` elements, and an item is a chunk of one */
  const long length = number[0], chunks = number[1], chunk = number[2];
  const long row = i / chunks, first = i % chunks * chunk, end = min(length, first + chunk);
  OUT a = load(a_buffer, call.start[1], locate(&call, row * length + first).s1);
  for (long k = first + 1; k < end; ++k) {
    const OUT b = load(a_buffer, call.start[1], locate(&call, row * length + k).s1);
    a = (VALUE)(REDUCE);
  }
  out[i] = a;

#elif defined(BMM) /* summing in blocks keeps the error of a long product small */
  const long4 at = locate(&call, i);
  const long length = number[0], a_step = number[1], b_step = number[2];
  global const IN* a = (global const IN*)(a_buffer + call.start[1]) + at.s1;
  global const IN* b = (global const IN*)(b_buffer + call.start[2]) + at.s2;
  OUT total = 0;
  for (long first = 0; first < length; first += 128) {
    OUT block = 0;
    for (long k = first; k < min(length, first + 128); ++k) block += a[k * a_step] * b[k * b_step];
    total += block;
  }
  out[at.s0] = total;

#elif defined(GATHER) /* b is the index, and a's stride along its dimension is `step` */
  const long4 at = locate(&call, i);
  const long limit = number[0], step = number[1];
  const long index = ((global const long*)(b_buffer + call.start[2]))[at.s2];
  if (index < 0 || index >= limit) *fault = BAD_INDEX;
  else out[at.s0] = load(a_buffer, call.start[1], at.s1 + index * step);

#elif defined(SCATTER) /* an item is a whole line, so that repeated indices never race */
  const long limit = number[0], step = number[1], length = number[2];
  for (long k = 0; k < length; ++k) {
    const long4 at = locate(&call, i * length + k);
    const long index = ((global const long*)(b_buffer + call.start[2]))[at.s2];
    if (index < 0 || index >= limit) {
      *fault = BAD_INDEX;
      return;
    }
    const IN a = out[at.s0 + index * step], b = load(a_buffer, call.start[1], at.s1);
    out[at.s0 + index * step] = (VALUE)(SCATTER);
  }

#elif defined(MERGE) /* b orders runs of `width` in each row of a; c gets runs twice as long */
  const long length = number[0], width = number[1], descending = number[2];
  const long k = i % length, row = i - k, own = k / width * width, other = own ^ width;
  global const long* order = (global const long*)(b_buffer + call.start[2]) + row;
  global const IN* a = (global const IN*)(a_buffer + call.start[1]);
  const long index = width == 1 ? k : order[k];
  const IN key = a[locate(&call, row + index).s1];
  long low = other, high = min(length, other + width);
  while (low < high) { /* equal keys keep their order */
    const long middle = (low + high) / 2;
    const IN rival = a[locate(&call, row + (width == 1 ? middle : order[middle])).s1];
    if (other < own ? !comes_before(key, rival, descending) : comes_before(rival, key, descending))
      low = middle + 1;
    else
      high = middle;
  }
  const long place = row + min(own, other) + (k - own) + (low - other);
  global long* merged = (global long*)(c_buffer + call.start[3]);
  if (2 * width < length) {
    merged[place] = index;
  } else {
    const long4 at = locate(&call, place);
    merged[at.s3] = index;
    out[at.s0] = key;
  }
#endif
}
