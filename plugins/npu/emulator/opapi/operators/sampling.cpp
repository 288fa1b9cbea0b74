// Narrowing the logits that a token is drawn from.
#include <cmath>

#include "opapi/kernel.h"

namespace emulator {
namespace {

void suitsTopKTopP(const Call& call) {
  require(call.arguments[1].present || call.arguments[2].present, kNullPointer,
          "it needs p, k or both");
  agree::inDtype<0, 1, 3>(call);
  agree::inShape<0, 3>(call);
  agree::withShape(call, {1, 2}, {call.tensor(0).shape[0]});
}

}  // namespace

// Logits that tie with the kth largest stay, and so does the largest, however small p is.
ACLNN(ApplyTopKTopP, takes({FLOATS, FLOATS, I32, FLOATS}).rank(2, 2).check(suitsTopKTopP),
      [](In logits, Opt p, Opt k, Out) {
        const int64_t size = logits.size(1);
        if (size == 1) return logits.clone();
        auto [rising, order] = logits.sort(true, 1, false);
        if (k) {
          require(k->min().item<int64_t>() >= 1 && k->max().item<int64_t>() <= size, kKernelFault,
                  "each k must be from 1 to ", size);
          const Tensor least = rising.gather(1, size - k->to(at::kLong).unsqueeze(1));
          rising.masked_fill_(rising < least, -INFINITY);
        }
        if (p) {
          const Tensor unlikely = rising.softmax(1).cumsum(1) <= 1 - p->unsqueeze(1);
          unlikely.select(1, -1).zero_();
          rising.masked_fill_(unlikely, -INFINITY);
        }
        return rising.scatter(1, order, rising);
      });

}  // namespace emulator
