// Flash attention for training.
#include <ATen/ops/zeros_like.h>

#include <numbers>

#include "opapi/dropout.h"
#include "opapi/operators/attention_scores.h"

namespace emulator {
namespace {

// The innerPrecise that makes a row with nothing to attend to zero, and not the mean of the values.
constexpr int64_t kZeroEmptyRows = 2;
// Scores are made for this many queries at a time, so that they take memory by the keys alone.
constexpr int64_t kQueriesAtOnce = 64;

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
    return group() == 1 ? ofKeys(x).contiguous() : ofKeys(x).repeat_interleave(group(), 1);
  }
  Tensor unshared(In gradient) const {
    return group() == 1 ? gradient : gradient.unflatten(1, {key_heads_, group()}).sum(2);
  }

  // Unless they follow the input, each sequence of a TND batch has its own block, head by head.
  Tensor ofStats(In x) const {
    if (options_.layout != "TND") return x;
    if (options_.stats_as_input) return ofQueries(x);
    return x.slice(0, start(options_.query_ends, index_), options_.query_ends[index_])
        .view({1, options_.heads, -1, kCopies});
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
  int64_t group() const { return options_.heads / key_heads_; }
  Tensor cut(In x, Ints ends) const {
    return ends.empty() ? x : x.slice(2, start(ends, index_), ends.at(index_));
  }

  const Options& options_;
  size_t index_;
  int64_t key_heads_;
};

// The scores of one part, for a block of its queries at a time.
class Scores {
 public:
  Scores(const Options& options, In q, In k) : options_(options), q_(q), k_(k) {
    if (!options.mask) return;
    const Sparsity sparsity{options.mode, options.before, options.after};
    forbidden_ = sparsity.forbidden(*options.mask, q.size(2), k.size(2));
    if (options.precision == kZeroEmptyRows || sparsity.emptiesRows(q.size(2), k.size(2))) {
      const Tensor empty = forbidden_.all(-1, true);
      if (empty.any().item<bool>()) empty_ = empty;
    }
  }

  // Moves on to the next block. The bits of dropout are in the order of all the scores together.
  bool next() {
    start_ = end_;
    end_ = options_.keep == 1 ? std::min(start_ + kQueriesAtOnce, q_.size(2)) : q_.size(2);
    return start_ < end_;
  }
  Tensor rows(In x) const { return x.size(-2) == 1 ? x : x.slice(-2, start_, end_); }

  Tensor block() const {
    const Tensor scores = rows(q_).matmul(k_.mT()).mul_(options_.scale);
    if (options_.bias) scores.add_(rows(*options_.bias), options_.bias_type ? options_.scale : 1);
    if (!forbidden_.defined()) return scores;
    // Adding is several times faster, and rounds a score of ordinary size away.
    if (!(std::abs(scores.sum().item<float>()) < 1e20f))
      return scores.masked_fill_(rows(forbidden_), kForbiddenScore);
    return scores.add_(rows(forbidden_).to(scores.dtype()), kForbiddenScore);
  }

  Tensor withoutEmptyRows(In x) const {
    return empty_.defined() ? x.masked_fill_(rows(empty_), 0) : x;
  }

 private:
  const Options& options_;
  const Tensor q_, k_;
  Tensor forbidden_, empty_;
  int64_t start_ = 0, end_ = 0;
};

// ATen's exp is very slow where it underflows, as it does for each forbidden score.
Tensor exponentiate(In x) { return x.mul_(std::numbers::log2e).exp2_(); }

void addProduct(In total, In left, In right) {
  total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1));
}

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
    const Tensor q = part.ofQueries(query), v = part.shared(value);
    if (q.numel() == 0 || v.size(2) == 0) continue;
    for (Scores scores(options, q, part.shared(key)); scores.next();) {
      const Tensor block = scores.block(), largest = block.amax(-1, true);
      const Tensor weights = block.softmax(-1);
      // The largest score has the weight exp(0) / sum.
      const Tensor sum = weights.amax(-1, true).reciprocal();
      assign(scores.rows(part.ofQueries(out)),
             part.dropped(scores.withoutEmptyRows(weights)).matmul(v));
      for (const auto& [to, each] : {std::pair(row_max, largest), std::pair(row_sum, sum)}) {
        if (to.defined()) assign(scores.rows(part.ofStats(to)), each.expand({-1, -1, -1, kCopies}));
      }
    }
  }
}

// It relies on the saved statistics and output, as a card does. The bias gets no gradient.
void backward(const Options& options, In query, In key, In value, In grad, Opt row_max, Opt row_sum,
              Opt out, In grad_query, In grad_key, In grad_value) {
  spoilGaps(options, key, value, {grad_query, grad_key, grad_value});
  for (size_t i = 0; i < partCount(options); ++i) {
    const Part part(options, query, key, i);
    const Tensor q = part.ofQueries(query), k = part.shared(key), dy = part.ofQueries(grad);
    if ((q.numel() == 0 || k.size(2) == 0) && options.layout == "TND") continue;
    const auto saved = [&](Opt stats) {
      return part.ofStats(stats.value().contiguous()).slice(-1, 0, 1);
    };
    const Tensor v = part.shared(value), largest = saved(row_max), sum = saved(row_sum);
    const Tensor along = (dy * part.ofQueries(out.value())).sum(-1, true);
    const Tensor of_keys = at::zeros_like(k, at::MemoryFormat::Contiguous),
                 of_values = at::zeros_like(v, at::MemoryFormat::Contiguous);
    for (Scores scores(options, q, k); scores.next();) {
      const Tensor weights = scores.withoutEmptyRows(
          exponentiate(scores.block().sub_(scores.rows(largest))).div_(scores.rows(sum)));
      const Tensor of_scores =
          part.dropped(scores.rows(dy).matmul(v.mT())).sub_(scores.rows(along)).mul_(weights);
      assign(scores.rows(part.ofQueries(grad_query)), of_scores.matmul(k).mul_(options.scale));
      addProduct(of_keys, of_scores.mT(), scores.rows(q));
      addProduct(of_values, part.dropped(weights).mT(), scores.rows(dy));
    }
    assign(part.ofKeys(grad_key), part.unshared(of_keys.mul_(options.scale)));
    assign(part.ofKeys(grad_value), part.unshared(of_values));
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
