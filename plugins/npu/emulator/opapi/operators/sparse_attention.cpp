// Attention to a few chosen keys, and the indexer that chooses them. The key has a single head, and
// the lengths are on the card.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <bit>

#include "opapi/operators/attention_rules.h"
#include "opapi/operators/paged_cache.h"

namespace emulator::sparse {
namespace {

constexpr Dtypes kHalves = F16 | BF16;

// How the queries, or the keys, lie. In layout TND the lengths are the sequences' ends.
struct Side {
  Text layout;
  Opt lengths;
  std::optional<Tensor> table;

  int64_t count(In x) const { return layout == "TND" ? lengths->numel() : x.size(0); }

  Tensor sequence(In x, int64_t i) const {
    const int64_t end = lengths ? (*lengths)[i].item<int64_t>() : x.size(1);
    const int64_t start = layout == "TND" && i ? (*lengths)[i - 1].item<int64_t>() : 0;
    require(0 <= start && start <= end, kKernelFault, "sequence ", i, " has a negative length");
    if (table) return readTokens(x, (*table)[i], end);
    return (layout == "TND" ? x : x[i]).narrow(0, start, end - start);
  }
  Tensor keys(In x, int64_t i) const { return sequence(x, i).squeeze(1).to(at::kFloat); }
};

int64_t visibleKeys(int64_t mode, int64_t row, int64_t rows, int64_t columns) {
  return mode == kDefault ? columns : std::max<int64_t>(columns - rows + row + 1, 0);
}

// The numbers of the arguments that both operators have. The key's layout follows the query's, and
// the band follows the mode.
struct Positions {
  size_t query_lengths, key_lengths, table, layout, mode;
};

Shape withLast(Shape shape, std::initializer_list<int64_t> last) {
  std::ranges::copy(last, shape.end() - last.size());
  return shape;
}

void checkSides(const Call& call, Positions at, int64_t head) {
  const Layout &query = call.tensor(0), &key = call.tensor(1);
  const Text layout = call.arguments[at.layout].string,
             of_key = call.arguments[at.layout + 1].string;
  const bool paged = of_key == "PA_BSND", packed = layout == "TND";
  const auto need = [&](bool holds, const auto&... problem) {
    require(holds, byTiling(call), problem...);
  };
  const auto given = [&](size_t i) { return agree::given(call, i); };
  need((packed || layout == "BSND") && (paged || of_key == layout), "layouts ", layout, " and ",
       of_key, " do not go together");
  need(query.rank() == std::ssize(layout) && key.rank() == (paged ? 4 : query.rank()) &&
           query.shape.back() == head && key.shape == withLast(key.shape, {1, head}),
       "the heads must have size ", head, ", and the key must have a single one");
  need(given(at.table) == paged && (given(at.query_lengths) || !packed) &&
           (given(at.key_lengths) || of_key == "BSND"),
       "layout PA_BSND alone takes a block table, and only BSND needs no lengths");
  const int64_t batch = packed ? call.tensor(at.query_lengths).numel() : query.shape[0];
  agree::withShape(call, {at.query_lengths, at.key_lengths}, {batch});
  if (paged) {
    need(key.numel() > 0, "the cache is empty");
    need(key.shape[1] % 16 == 0 && key.shape[1] <= 1024,
         "a block must be a multiple of 16 tokens, and at most 1024");
    need(call.tensor(at.table).rank() == 2 && call.tensor(at.table).shape[0] == batch,
         "the block table must have a row for each sequence");
  }
  need(of_key != "BSND" || key.shape[0] == batch, "query and key differ in batch size");
  const auto integer = [&](size_t offset) { return call.arguments[at.mode + offset].word.integer; };
  need((integer(0) == kDefault || integer(0) == kCausalFromEnd) && integer(1) == INT64_MAX &&
           integer(2) == INT64_MAX,
       "it has only sparse modes 0 and 3, and no band");
}

void suitsAttention(const Call& call) {
  checkSides(call, {5, 6, 4, 11, 13}, 512);
  const Shape &query = call.tensor(0).shape, &key = call.tensor(1).shape;
  const int64_t heads = query.end()[-2], run = call.arguments[10].word.integer;
  const bool paged = agree::given(call, 4), with_statistics = call.arguments[17].word.integer;
  const auto isPowerOfTwo = [](int64_t n) { return n <= 128 && std::has_single_bit(uint64_t(n)); };
  require(isPowerOfTwo(heads) && isPowerOfTwo(run) && (!paged || key[1] % run == 0), byTiling(call),
          "the heads and sparseBlockSize must be powers of two up to 128, and it divides a block");
  require(call.arguments[16].word.integer == 2 && agree::given(call, 7) && agree::given(call, 8),
          byTiling(call), "it takes only attentionMode 2, with queryRope and keyRope");
  require(!(paged && with_statistics), byTiling(call), "a paged cache gives no statistics");
  require(!paged || call.tensor(4).numel() > 0, byTiling(call), "the block table is empty");
  agree::inDtype<0, 1, 2, 7, 8, 18>(call), agree::inShape<1, 2>(call), agree::inShape<0, 18>(call);
  agree::withShape(call, {7}, withLast(query, {64})),
      agree::withShape(call, {8}, withLast(key, {64}));
  require(call.tensor(3).numel() > 0, byTiling(call), "no key is chosen");
  agree::withShape(call, {3}, withLast(query, {1, call.tensor(3).shape.back()}));
  if (!with_statistics) return;
  require(agree::given(call, 19) && agree::given(call, 20), kNullPointer, "no room for statistics");
  agree::withShape(
      call, {19, 20},
      query.size() == 3 ? Shape{1, query[0], heads} : Shape{query[0], 1, query[1], heads});
}

// An index stands for a run of keys, and the first negative one ends the list.
Tensor chosenKeys(In indices, int64_t run, int64_t visible) {
  const Tensor listed = indices.masked_select((indices < 0).cumsum(0) == 0).to(at::kLong);
  const Tensor positions = listed.unsqueeze(1) * run + at::arange(run, at::kLong);
  return positions.masked_select(positions < visible);
}

void suitsIndexer(const Call& call) {
  checkSides(call, {3, 4, 5, 6, 9}, 128);
  const Shape& query = call.tensor(0).shape;
  const int64_t count = call.arguments[8].word.integer;
  const bool with_values = call.arguments[12].word.integer;
  require(query.end()[-2] <= 64, byTiling(call), "the query has more than 64 heads");
  require(count > 0 && (count <= 2048 || (count <= 8192 && count % 1024 == 0)), byTiling(call),
          "sparseCount must be at most 2048, or a multiple of 1024 up to 8192");
  require(!with_values || (agree::given(call, 14) && !agree::given(call, 5)), byTiling(call),
          "the scores need an output, and a paged cache gives none");
  agree::inDtype<0, 1, 14>(call);
  if (call.tensor(2).dtype != kFloat) agree::inDtype<0, 2>(call);
  agree::withShape(call, {2}, Shape(query.begin(), query.end() - 1));
  agree::withShape(call, {13, 14}, withLast(query, {1, count}));
}

}  // namespace

// Without a value, the key serves. A query that is padding, or has no key, gets zeros.
ACLNN(SparseFlashAttention,
      moves({kHalves, kHalves, kHalves, I32, I32, I32, I32, kHalves, kHalves, kHalves, F32})
          .rank(3, 4)
          .generated()
          .check(suitsAttention),
      [](In query, In key, Opt value, In indices, Opt table, Opt query_lengths, Opt key_lengths,
         Opt query_rope, Opt key_rope, double scale, int64_t run, Text layout, Text key_layout,
         int64_t mode, int64_t, int64_t, int64_t, bool with_statistics, Out out, OptOut largest,
         OptOut sum) {
        const Side queries{layout, query_lengths}, keys{key_layout, key_lengths, table};
        out.zero_();
        if (with_statistics) largest.zero_(), sum.zero_();
        for (int64_t i = 0; i < queries.count(query); ++i) {
          const auto mine = [&](In x) { return queries.sequence(x, i); };
          const Tensor q = at::cat({mine(query), mine(*query_rope)}, -1).to(at::kFloat);
          const Tensor k = at::cat({keys.keys(key, i), keys.keys(*key_rope, i)}, -1);
          const Tensor v = keys.keys(value.value_or(key), i), lists = mine(indices),
                       rows = mine(out);
          for (int64_t row = 0; row < q.size(0); ++row) {
            const Tensor chosen =
                chosenKeys(lists[row][0], run, visibleKeys(mode, row, q.size(0), k.size(0)));
            if (chosen.numel() == 0) continue;
            const Tensor scores = q[row].matmul(k.index_select(0, chosen).t()) * scale;
            rows[row].copy_(scores.softmax(-1).matmul(v.index_select(0, chosen)));
            if (!with_statistics) continue;
            mine(largest.squeeze(-3))[row].copy_(scores.amax(-1));
            mine(sum.squeeze(-3))[row].copy_((scores - scores.amax(-1, true)).exp().sum(-1));
          }
        }
      });

// The best keys come first. Where a query sees too few, the rest are -1.
ACLNN(LightningIndexer,
      moves({kHalves, kHalves, FLOATS, I32, I32, I32, I32, kHalves})
          .rank(3, 4)
          .generated()
          .check(suitsIndexer),
      [](In query, In key, In weights, Opt query_lengths, Opt key_lengths, Opt table, Text layout,
         Text key_layout, int64_t count, int64_t mode, int64_t, int64_t, bool with_values,
         Out indices, OptOut values) {
        const Side queries{layout, query_lengths}, keys{key_layout, key_lengths, table};
        indices.fill_(-1);
        if (with_values) values.fill_(-std::numeric_limits<float>::infinity());
        for (int64_t i = 0; i < queries.count(query); ++i) {
          const auto mine = [&](In x) { return queries.sequence(x, i); };
          const Tensor q = mine(query).to(at::kFloat), w = mine(weights).to(at::kFloat);
          const Tensor k = keys.keys(key, i);
          for (int64_t row = 0; row < q.size(0); ++row) {
            const Tensor seen = k.slice(0, 0, visibleKeys(mode, row, q.size(0), k.size(0)));
            const Tensor scores = (q[row].matmul(seen.t()).relu() * w[row].unsqueeze(1)).sum(0);
            const auto [best, order] = scores.sort(/*stable=*/std::optional(true), 0, true);
            const int64_t kept = std::min(count, seen.size(0));
            mine(indices)[row][0].slice(0, 0, kept).copy_(order.slice(0, 0, kept));
            if (with_values) mine(values)[row][0].slice(0, 0, kept).copy_(best.slice(0, 0, kept));
          }
        }
      });

}  // namespace emulator::sparse
