// The arithmetic of inference attention. It widens only the tokens that a sequence has.
#include <ATen/ops/cat.h>

#include "opapi/operators/infer_call.h"
#include "opapi/operators/paged_cache.h"

namespace emulator::infer {
namespace {

// The logsumexp of a query that attends to nothing.
constexpr float kNoKeys = std::numeric_limits<float>::infinity();
// The bit of innerPrecise that zeroes the rows which a mask empties.
constexpr int64_t kZeroesEmptyRows = 2;

// One sequence. Its tensors have the axes head, position, feature.
class Attention {
 public:
  Attention(const Request& request, const Frame& frame, const Sequence& sequence, int64_t index)
      : r_(request), frame_(frame), s_(sequence), index_(index) {}

  void run() const {
    const Tensor out = rowsOf(kOut, r_.out_layout);
    const Tensor lse = r_.integer(kWantsLse) ? rowsOf(kLse, r_.packed ? "TND" : "BNSD") : Tensor();
    if (s_.rows == 0) return;
    if (s_.columns == 0) {
      out.zero_();
      if (lse.defined()) lse.fill_(kNoKeys);
      return;
    }
    Tensor scores = products(kQuery, dequantized(kKey));
    if (r_.tensor(kQueryRope)) scores += products(kQueryRope, keysOf(kKeyRope));
    scores *= r_.argument(kScale).word.real;
    if (r_.tensor(kBias)) scores += mine(given(kBias)).slice(1, 0, s_.rows).slice(2, 0, s_.columns);
    const Tensor empty_rows = applyMask(scores);
    // A sink takes a share of the weight, and has no value.
    if (r_.tensor(kSinks))
      scores = at::cat({scores, given(kSinks).view({-1, 1, 1}).expand({-1, s_.rows, 1})}, -1);
    Tensor weights = scores.softmax(-1).slice(-1, 0, s_.columns);
    if (empty_rows.defined()) weights.masked_fill_(empty_rows, 0);
    out.copy_(grouped(weights).matmul(dequantized(kValue)).view(out.sizes()));
    if (!lse.defined()) return;
    lse.copy_(scores.logsumexp(-1, true));
    if (empty_rows.defined()) lse.masked_fill_(empty_rows, kNoKeys);
  }

 private:
  const Tensor& given(Name name) const { return frame_.tensor(r_.position(name)); }
  Tensor mine(In batched) const { return batched[batched.size(0) == 1 ? 0 : index_]; }
  // The queries of all heads that share a key's head, one after another.
  Tensor grouped(In x) const { return x.reshape({r_.key_heads, -1, x.size(-1)}); }

  Tensor rowsOf(Name name, Text layout) const {
    return byHeads(given(name), layout, r_.heads)[s_.batch].narrow(1, s_.first_row, s_.rows);
  }

  Tensor keysOf(Name name) const {
    const Tensor& x = given(name);
    if (!r_.paged) {
      const Tensor batch = byHeads(x, r_.layout, r_.key_heads)[s_.batch];
      return batch.narrow(1, s_.first_column, s_.columns).to(at::kFloat);
    }
    const Tensor tokens = readTokens(x.movedim(-2, 1), given(kTable)[index_], s_.columns);
    return tokens.reshape({s_.columns, r_.key_heads, -1}).transpose(0, 1).to(at::kFloat);
  }

  // An int8 cache holds x / scale - offset.
  Tensor dequantized(Name name) const {
    const Tensor x = keysOf(name);
    if (given(name).is_floating_point()) return x;
    const bool apart = r_.tensor(kKeyScale), is_value = name == kValue;
    const bool by_token = apart ? r_.integer(is_value ? kValueScaleMode : kKeyScaleMode)
                                : r_.decodes && r_.integer(kScalesMode);
    const auto factor = [&](Name of_both, Name of_key, Name of_value) {
      const Name chosen = !apart ? of_both : is_value ? of_value : of_key;
      if (!r_.tensor(chosen)) return wrap(0);
      const Tensor all = apart ? given(chosen) : given(chosen).reshape({2, -1})[is_value];
      if (by_token) return all.reshape({r_.query.batch, -1, 1})[index_].slice(0, 0, s_.columns);
      return all.reshape({all.numel() == 1 ? 1 : r_.key_heads, 1, -1});
    };
    return (x + factor(kOffsets, kKeyOffset, kValueOffset)) *
           factor(kScales, kKeyScale, kValueScale);
  }

  Tensor products(Name of_queries, In keys) const {
    const Tensor queries = grouped(rowsOf(of_queries, r_.layout).to(at::kFloat));
    return queries.matmul(keys.mT()).view({r_.heads, s_.rows, s_.columns});
  }

  // Returns the rows that are to be zero, if any can be.
  Tensor applyMask(In scores) const {
    if (!r_.tensor(kMask)) return {};
    const Tensor mask = mine(given(kMask).view(r_.maskShape()));
    const Tensor forbidden = r_.sparsity.forbidden(mask, s_.rows, s_.columns);
    scores.masked_fill_(forbidden, kForbiddenScore);
    const bool asked = r_.integer(kPrecision) & kZeroesEmptyRows && !r_.decodes;
    return asked || r_.sparsity.emptiesRows(s_.rows, s_.columns) ? forbidden.all(-1, true)
                                                                 : Tensor();
  }

  const Request& r_;
  const Frame& frame_;
  const Sequence& s_;
  const int64_t index_;
};

}  // namespace

// Padding gets zeros. In a packed layout, tokens after the last sequence keep what they held.
void attend(const Request& request, const Frame& frame) {
  const bool no_keys = request.tensor(kKey)->numel() == 0;
  if (!request.packed || no_keys) {
    frame.tensor(request.position(kOut)).zero_();
    if (request.integer(kWantsLse)) frame.tensor(request.position(kLse)).fill_(kNoKeys);
  }
  if (no_keys || request.tensor(kQuery)->numel() == 0) return;
  int64_t index = 0;
  for (const Sequence& sequence : request.sequences())
    Attention(request, frame, sequence, index++).run();
}

}  // namespace emulator::infer
