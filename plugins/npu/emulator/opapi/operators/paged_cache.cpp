// Tokens into and out of a paged cache. In mode Norm a cache is [block, token, head, feature]. In
// mode PA_NZ a token is cut into pieces of 32 bytes, and the cache is [block, piece, token, byte].
#include "opapi/operators/paged_cache.h"

namespace emulator {
namespace {

// A cache is never unpacked: in format FRACTAL_NZ, a PA_NZ cache has the same bytes as in ND.
using PagedCache = Marked<Stored, Role::kUpdated>;
constexpr int64_t kPieceBytes = 32;
constexpr Dtypes kPageable = F16 | BF16 | I8;

Tensor byTokens(Stored cache, Text mode) {
  return mode == "PA_NZ" ? alias(cache).movedim(-2, 1) : alias(cache);
}

// Returns the size of a block. A row of `tokens` is one token.
int64_t checkPagedCache(const Layout& cache, const Layout& tokens, Text mode) {
  require(mode.empty() || mode == "Norm" || mode == "PA_NZ", kTilingRefused,
          "there is no cache mode ", mode);
  require(cache.dtype == tokens.dtype, kRefused, "a cache and its tokens differ in dtype");
  require(settings.cann >= kCann91 || cache.contiguous(), kRefused,
          "before CANN 9.1, a cache must be contiguous");
  const bool in_pieces = mode == "PA_NZ";
  require(cache.rank() == 4 || (in_pieces && cache.rank() == 5), kTilingRefused,
          "a cache of shape ", cache.shape, " has the wrong rank");
  const int64_t size = cache.shape[in_pieces ? cache.rank() - 2 : 1];
  const int64_t piece = kPieceBytes / itemSize(cache.dtype), head = tokens.shape.back();
  Shape due(tokens.shape.begin() + 1, tokens.shape.end());
  if (in_pieces) {
    require(head % piece == 0, kTilingRefused, "in mode PA_NZ, a head must be whole pieces of ",
            kPieceBytes, " bytes");
    due.back() /= piece;
    if (cache.rank() == 4) due = {product(due)};
    due.insert(due.end(), {size, piece});
  } else {
    due.insert(due.begin(), size);
  }
  due.insert(due.begin(), cache.shape[0]);
  require(cache.shape == due, kTilingRefused, "tokens of shape ", tokens.shape,
          " need a cache of shape ", due, ", not ", cache.shape);
  require(!isPrivate(cache.format) || (cache.format == kFractalNZ && in_pieces && size % 16 == 0),
          kRefused, "this cache cannot be in format ", nameOf(cache.format));
  return size;
}

int64_t checkPagedCaches(const Layout& key_cache, const Layout& key, const Layout& value_cache,
                         const Layout& value, Text mode) {
  const int64_t size = checkPagedCache(key_cache, key, mode);
  require(checkPagedCache(value_cache, value, mode) == size &&
              key_cache.shape[0] == value_cache.shape[0],
          kTilingRefused, "the two caches differ in their blocks");
  require(key.shape[0] == value.shape[0], kTilingRefused, "key and value differ in their tokens");
  require(key.dtype == value.dtype || (mode == "PA_NZ" && value.dtype != kInt8), kRefused,
          "key and value differ in dtype");
  return size;
}

void suitsPagedScatter(const Call& call) {
  const Layout &key = call.tensor(0), &slots = call.tensor(2), &value = call.tensor(3);
  if (key.numel() == 0 && value.numel() == 0) return;
  const Text scatter_mode = call.arguments[9].string;
  require(scatter_mode.empty() || scatter_mode == "None", kInternal, "scatter mode ", scatter_mode,
          " is not emulated");
  require(key.rank() == 3 && value.rank() == 3 && key.shape[1] == value.shape[1], kTilingRefused,
          "key and value must be [token, head, feature], with the same heads");
  const int64_t size =
      checkPagedCaches(call.tensor(1), key, call.tensor(4), value, call.arguments[8].string);
  require(key.shape[0] <= call.tensor(1).shape[0] * size, kTilingRefused,
          "there are more tokens than the cache has slots");
  require(slots.rank() == 1 && slots.shape[0] >= key.shape[0], kTilingRefused,
          "there must be a slot for each token");
}

// A negative slot marks a token that is only padding.
void writeTokens(In cache, In slots, In tokens) {
  const Tensor wanted = (slots.slice(0, 0, tokens.size(0)) >= 0).nonzero().squeeze(1);
  if (wanted.numel() == 0) return;
  const Tensor places = slots.index_select(0, wanted).to(at::kLong);
  const int64_t size = cache.size(1), last = places.max().item<int64_t>();
  require(last < cache.size(0) * size, kKernelFault, "slot ", last, " is outside the cache");
  Shape shape = cache.sizes().slice(1).vec();
  shape[0] = wanted.numel();
  cache.index_put_({places.floor_divide(size), places.remainder(size)},
                   tokens.index_select(0, wanted).reshape(shape));
}

void suitsPagedGather(const Call& call) {
  const Layout &table = call.tensor(2), &key = call.tensor(4), &value = call.tensor(5);
  const Text mode = call.arguments[7].string;
  const int64_t rank = mode == "PA_NZ" ? 2 : 3;
  require(key.rank() == rank && value.rank() == rank, kRefused, "key and value must have ", rank,
          " dimensions");
  checkPagedCaches(call.tensor(0), key, call.tensor(1), value, mode);
  agree::inDtype<0, 1>(call);
  require(table.rank() == 2 && table.numel() > 0, kTilingRefused,
          "the block table must be a matrix that is not empty");
  agree::withShape(call, {3}, {table.shape[0] + call.arguments[8].word.integer});
  agree::withShape(call, {6}, {table.shape[0]});
}

// An offset skips whole blocks only. Rows after the last sequence keep what they held.
void gatherTokens(In cache, In table, In lengths, Opt offsets, In out) {
  int64_t start = 0;
  for (int64_t i = 0; i < table.size(0); ++i) {
    const int64_t count = lengths[i].item<int64_t>();
    const int64_t skipped = offsets ? (*offsets)[i].item<int64_t>() / cache.size(1) : 0;
    require(count >= 0 && skipped >= 0 && start + count <= out.size(0), kKernelFault, "sequence ",
            i, " does not fit into the output");
    const Tensor rows = out.narrow(0, start, count);
    rows.copy_(readTokens(cache, table[i].slice(0, skipped), count).reshape_as(rows));
    start += count;
  }
}

}  // namespace

Tensor readTokens(In cache, In table, int64_t count) {
  const int64_t needed = (count + cache.size(1) - 1) / cache.size(1);
  require(needed <= table.size(0), kKernelFault, "the block table is too short for ", count,
          " tokens");
  const Tensor blocks = table.slice(0, 0, needed).to(at::kLong);
  require(((blocks >= 0) & (blocks < cache.size(0))).all().item<bool>(), kKernelFault,
          "the block table names a block outside the cache");
  // Unlike index_select, this never makes the whole cache contiguous.
  return cache.index({blocks}).flatten(0, 1).slice(0, 0, count);
}

// The three tensors for compression serve only the other scatter modes.
ACLNN(ScatterPaKvCache,
      moves({kPageable, kPageable, INDEX, kPageable, kPageable, INDEX})
          .packed({1, 4})
          .check(suitsPagedScatter),
      [](In key, PagedCache key_cache, In slots, In value, PagedCache value_cache, Opt, Opt, Opt,
         Text mode, Text, OptInts, OptInts) {
        writeTokens(byTokens(key_cache, mode), slots, key);
        writeTokens(byTokens(value_cache, mode), slots, value);
      });

ACLNN(GatherPaKvCache,
      moves({kPageable, kPageable, I32, I32, kPageable, kPageable, I32})
          .rank(4, 4)
          .packed({0, 1})
          .check(suitsPagedGather),
      [](RawIn key_cache, RawIn value_cache, In table, In given, InOut key, InOut value,
         Opt offsets, Text mode, bool cumulative) {
        const Tensor lengths = cumulative ? given.diff() : given;
        gatherTokens(byTokens(key_cache, mode), table, lengths, offsets, key);
        gatherTokens(byTokens(value_cache, mode), table, lengths, offsets, value);
      });

}  // namespace emulator
