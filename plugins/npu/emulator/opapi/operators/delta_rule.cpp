// Linear attention by the gated delta rule. A card works in chunks, and this token by token.
#include <ATen/ops/empty_like.h>

#include "opapi/kernel.h"

namespace emulator {
namespace {

void suitsDeltaRule(const Call& call) {
  constexpr int64_t kMostHeads = 64, kLargestHead = 128;
  const Shape &key = call.tensor(0).shape, &value = call.tensor(2).shape;
  require(value.size() == 3 && call.tensor(5).rank() == 1 && product(key) > 0 &&
              product(value) > 0 && call.tensor(5).numel() > 0 && key[0] == value[0],
          byTiling(call), "it takes tokens with heads, and a vector of lengths");
  require(value[1] <= kMostHeads && value[1] % key[1] == 0 &&
              std::max(key[2], value[2]) <= kLargestHead,
          byTiling(call), "it takes up to ", kMostHeads, " heads of up to ", kLargestHead,
          " elements, and each key head must serve as many value heads");
  agree::inShape<0, 1>(call);
  agree::inShape<2, 8>(call);
  agree::withShape(call, {3, 6}, {value[0], value[1]});
  agree::withShape(call, {4, 9}, {call.tensor(5).numel(), value[1], value[2], key[2]});
}

}  // namespace

ACLNN(ChunkGatedDeltaRule,
      takes({BF16, BF16, BF16, BF16, BF16, I32, F32, BF16})
          .rank(3, 3)
          .since(kCann91)
          .check(suitsDeltaRule),
      [](In query, In key, In value, In beta, In initial, In lengths, Opt log_decay, float scale,
         Out, Out) {
        require(lengths.min().item<int64_t>() >= 0 && lengths.sum().item<int64_t>() == key.size(0),
                kKernelFault, "the lengths must add up to the ", key.size(0), " tokens");
        const auto columns = [&](In x) {
          return x.repeat_interleave(value.size(1) / x.size(1), 1).unsqueeze(-1);
        };
        const Tensor q = columns(query * scale), k = columns(key), v = columns(value);
        const Tensor out = at::empty_like(value), states = initial.clone();
        for (int64_t sequence = 0, t = 0; sequence < lengths.numel(); ++sequence) {
          const Tensor state = states[sequence];
          for (const int64_t end = t + lengths[sequence].item<int64_t>(); t < end; ++t) {
            if (log_decay) state.mul_((*log_decay)[t].exp().view({-1, 1, 1}));
            state.baddbmm_((v[t] - state.bmm(k[t])) * beta[t].view({-1, 1, 1}), k[t].mT());
            out[t].copy_(state.bmm(q[t]).squeeze(-1));
          }
        }
        return std::tuple(out, states);
      });

}  // namespace emulator
