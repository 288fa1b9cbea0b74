// Flash attention for training.
#include "opapi/dropout.h"
#include "opapi/operators/attention_scores.h"

namespace emulator {
namespace {

// The innerPrecise that makes a row with nothing to attend to zero, and not the mean of the values.
constexpr int64_t kZeroEmptyRows = 2;

struct Options {
  std::optional<Tensor> bias, dropout, mask;
  double scale, keep;
  int64_t before, after, heads;
  Text layout;
  int64_t precision, mode;
  // Where the sequences end, in layout TND.
  Ints query_ends, key_ends;
  bool stats_as_input = false;
  // pseType: 0 adds the bias to the scaled scores, and 1 adds it before they are scaled.
  int64_t bias_type = 1;
};

// One batch of equally long sequences: all of them, or in layout TND a single one.
class Part {
 public:
  Part(const Options& options, In query, In key, size_t index) : options_(options), index_(index) {
    const Tensor q = byHeads(query, options.layout, options.heads);
    key_heads_ = key.size(-1) / q.size(3);
    key_heads_ = byHeads(key, options.layout, key_heads_).size(1);
  }

  Tensor ofQueries(In x) const {
    return cut(byHeads(x, options_.layout, options_.heads), options_.query_ends);
  }
  Tensor ofKeys(In x) const {
    return cut(byHeads(x, options_.layout, key_heads_), options_.key_ends);
  }
  Tensor shared(In x) const {
    return group() == 1 ? ofKeys(x) : ofKeys(x).repeat_interleave(group(), 1);
  }
  Tensor unshared(In gradient) const { return gradient.unflatten(1, {key_heads_, group()}).sum(2); }

  // Unless they follow the input, each sequence of a TND batch has its own block, head by head.
  Tensor ofStats(In x) const {
    if (options_.layout != "TND") return x;
    if (options_.stats_as_input) return ofQueries(x);
    return x.slice(0, start(options_.query_ends, index_), options_.query_ends[index_])
        .view({1, options_.heads, -1, kCopies});
  }

  // The scores, and where they are masked.
  std::pair<Tensor, Tensor> scores(In q, In k) const {
    Tensor scores = q.matmul(k.mT());
    scores *= options_.scale;
    if (options_.bias) scores.add_(*options_.bias, options_.bias_type ? options_.scale : 1);
    if (!options_.mask) return {scores, {}};
    const Tensor forbidden = sparsity().forbidden(*options_.mask, scores.size(2), scores.size(3));
    return {scores.masked_fill_(forbidden, kForbiddenScore), forbidden};
  }

  Tensor withoutEmptyRows(In weights, In forbidden) const {
    if (!forbidden.defined()) return weights;
    const bool foreseen = sparsity().emptiesRows(weights.size(2), weights.size(3));
    if (options_.precision != kZeroEmptyRows && !foreseen) return weights;
    return weights.masked_fill(forbidden.all(-1, true), 0);
  }

  Tensor dropped(In weights) const {
    if (options_.keep == 1) return weights;
    int64_t skipped = 0;
    for (size_t i = 0; i < index_; ++i) {
      skipped += options_.heads * (options_.query_ends[i] - start(options_.query_ends, i)) *
                 (options_.key_ends[i] - start(options_.key_ends, i));
    }
    const Tensor kept = keptBy(*options_.dropout, skipped + weights.numel()).slice(0, skipped);
    return weights * kept.view_as(weights) * (1 / options_.keep);
  }

 private:
  static int64_t start(Ints ends, size_t index) { return index ? ends[index - 1] : 0; }
  Sparsity sparsity() const { return {options_.mode, options_.before, options_.after}; }
  int64_t group() const { return options_.heads / key_heads_; }
  Tensor cut(In x, Ints ends) const {
    return ends.empty() ? x : x.slice(2, start(ends, index_), ends.at(index_));
  }

  const Options& options_;
  size_t index_;
  int64_t key_heads_;
};

size_t partCount(const Options& options) { return std::max<size_t>(options.query_ends.size(), 1); }

// CANN may pad heads of an odd size, or narrower values, and then copies each result out whole. So
// tokens outside every sequence do not keep what the output held.
void spoilGaps(const Options& options, In key, In value, std::initializer_list<Tensor> outputs) {
  if (options.layout != "TND" || (key.size(2) % 16 == 0 && key.size(2) == value.size(2))) return;
  for (In output : outputs) output.fill_(std::numeric_limits<float>::quiet_NaN());
}

void forward(const Options& options, In query, In key, In value, In row_max, In row_sum, In out) {
  spoilGaps(options, key, value, {out});
  for (size_t i = 0; i < partCount(options); ++i) {
    const Part part(options, query, key, i);
    const auto [scores, forbidden] = part.scores(part.ofQueries(query), part.shared(key));
    if (scores.numel() == 0) continue;
    const Tensor largest = scores.amax(-1, true), sum = scores.sub_(largest).exp_().sum(-1, true);
    const Tensor weights = part.dropped(part.withoutEmptyRows(scores.div_(sum), forbidden));
    assign(part.ofQueries(out), weights.matmul(part.shared(value)));
    if (row_max.defined()) assign(part.ofStats(row_max), largest.expand({-1, -1, -1, kCopies}));
    if (row_sum.defined()) assign(part.ofStats(row_sum), sum.expand({-1, -1, -1, kCopies}));
  }
}

// It relies on the saved statistics and output, as a card does. The bias gets no gradient.
void backward(const Options& options, In query, In key, In value, In grad, Opt row_max, Opt row_sum,
              Opt out, In grad_query, In grad_key, In grad_value) {
  spoilGaps(options, key, value, {grad_query, grad_key, grad_value});
  for (size_t i = 0; i < partCount(options); ++i) {
    const Part part(options, query, key, i);
    const Tensor q = part.ofQueries(query), k = part.shared(key), dy = part.ofQueries(grad);
    const auto [scores, forbidden] = part.scores(q, k);
    if (scores.numel() == 0 && options.layout == "TND") continue;
    const auto saved = [&](Opt stats) {
      return part.ofStats(stats.value().contiguous()).slice(-1, 0, 1);
    };
    const Tensor weights =
        part.withoutEmptyRows(scores.sub_(saved(row_max)).exp_().div_(saved(row_sum)), forbidden);
    const Tensor along = (dy * part.ofQueries(out.value())).sum(-1, true);
    const Tensor grad_scores =
        weights * (part.dropped(dy.matmul(part.shared(value).mT())) - along) * options.scale;
    assign(part.ofQueries(grad_query), grad_scores.matmul(k));
    assign(part.ofKeys(grad_key), part.unshared(grad_scores.mT().matmul(q)));
    assign(part.ofKeys(grad_value), part.unshared(part.dropped(weights).mT().matmul(dy)));
  }
}

constexpr Dtypes MASK = BOOL | U8;
// The padding mask is not emulated, so it takes no dtype.
constexpr Limits kForward = takes({FLOATS, FLOATS, FLOATS, FLOATS, U8, 0, MASK, F32, F32, FLOATS})
                                .rank(3, 4)
                                .check(suitsFlashAttention);
constexpr Limits kBackward =
    takes({FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, U8, 0, MASK, F32, F32, FLOATS})
        .rank(3, 4)
        .check(suitsFlashAttention);

}  // namespace

ACLNN(FlashAttentionScore, kForward,
      [](In q, In k, In v, Opt bias, Opt dropout, Opt, Opt mask, OptInts, double scale, double keep,
         int64_t before, int64_t after, int64_t count, Text layout, int64_t precision, int64_t mode,
         Out row_max, Out row_sum, OptOut, Out out) {
        forward({bias, dropout, mask, scale, keep, before, after, count, layout, precision, mode},
                q, k, v, row_max, row_sum, out);
      });
ACLNN(FlashAttentionScoreV2, kForward,
      [](In q, In k, In v, Opt bias, Opt dropout, Opt, Opt mask, OptInts, OptInts, OptInts,
         double scale, double keep, int64_t before, int64_t after, int64_t count, Text layout,
         int64_t precision, int64_t mode, int64_t bias_type, Out row_max, Out row_sum, OptOut,
         Out out) {
        forward({bias,
                 dropout,
                 mask,
                 scale,
                 keep,
                 before,
                 after,
                 count,
                 layout,
                 precision,
                 mode,
                 {},
                 {},
                 false,
                 bias_type},
                q, k, v, row_max, row_sum, out);
      });
ACLNN(FlashAttentionScoreGradV2, kBackward,
      [](In q, In k, In v, In grad, Opt bias, Opt dropout, Opt, Opt mask, Opt row_max, Opt row_sum,
         Opt, Opt out, OptInts, OptInts, OptInts, double scale, double keep, int64_t before,
         int64_t after, int64_t count, Text layout, int64_t precision, int64_t mode,
         int64_t bias_type, Out dq, Out dk, Out dv, OptOut) {
        backward({bias,
                  dropout,
                  mask,
                  scale,
                  keep,
                  before,
                  after,
                  count,
                  layout,
                  precision,
                  mode,
                  {},
                  {},
                  false,
                  bias_type},
                 q, k, v, grad, row_max, row_sum, out, dq, dk, dv);
      });
ACLNN(FlashAttentionVarLenScore, kForward,
      [](In q, In k, In v, Opt bias, Opt dropout, Opt, Opt mask, OptInts, Ints query_ends,
         Ints key_ends, double scale, double keep, int64_t before, int64_t after, int64_t count,
         Text layout, int64_t precision, int64_t mode, Out row_max, Out row_sum, OptOut, Out out) {
        forward({bias, dropout, mask, scale, keep, before, after, count, layout, precision, mode,
                 query_ends, key_ends},
                q, k, v, row_max, row_sum, out);
      });
ACLNN(FlashAttentionVarLenScoreV4, kForward,
      [](In q, In k, In v, Opt bias, Opt dropout, Opt, Opt mask, OptInts, Ints query_ends,
         Ints key_ends, double scale, double keep, int64_t before, int64_t after, int64_t count,
         Text layout, int64_t precision, int64_t mode, Text stats, Out row_max, Out row_sum, OptOut,
         Out out) {
        forward({bias, dropout, mask, scale, keep, before, after, count, layout, precision, mode,
                 query_ends, key_ends, stats == "same_as_input"},
                q, k, v, row_max, row_sum, out);
      });
ACLNN(FlashAttentionScoreGrad, kBackward,
      [](In q, In k, In v, In grad, Opt bias, Opt dropout, Opt, Opt mask, Opt row_max, Opt row_sum,
         Opt, Opt out, OptInts, double scale, double keep, int64_t before, int64_t after,
         int64_t count, Text layout, int64_t precision, int64_t mode, Out dq, Out dk, Out dv,
         OptOut) {
        backward({bias, dropout, mask, scale, keep, before, after, count, layout, precision, mode},
                 q, k, v, grad, row_max, row_sum, out, dq, dk, dv);
      });
ACLNN(FlashAttentionUnpaddingScoreGrad, kBackward,
      [](In q, In k, In v, In grad, Opt bias, Opt dropout, Opt, Opt mask, Opt row_max, Opt row_sum,
         Opt, Opt out, OptInts, Ints query_ends, Ints key_ends, double scale, double keep,
         int64_t before, int64_t after, int64_t count, Text layout, int64_t precision, int64_t mode,
         Out dq, Out dk, Out dv, OptOut) {
        backward({bias, dropout, mask, scale, keep, before, after, count, layout, precision, mode,
                  query_ends, key_ends},
                 q, k, v, grad, row_max, row_sum, out, dq, dk, dv);
      });
ACLNN(FlashAttentionUnpaddingScoreGradV4, kBackward,
      [](In q, In k, In v, In grad, Opt bias, Opt dropout, Opt, Opt mask, Opt row_max, Opt row_sum,
         Opt, Opt out, OptInts, Ints query_ends, Ints key_ends, double scale, double keep,
         int64_t before, int64_t after, int64_t count, Text layout, int64_t precision, int64_t mode,
         Out dq, Out dk, Out dv, OptOut, Text stats) {
        backward({bias, dropout, mask, scale, keep, before, after, count, layout, precision, mode,
                  query_ends, key_ends, stats == "same_as_input"},
                 q, k, v, grad, row_max, row_sum, out, dq, dk, dv);
      });

}  // namespace emulator
