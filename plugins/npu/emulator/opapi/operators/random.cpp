// Random numbers. An operator has no state: its values follow from the seed and the offset, and
// are neither a card's nor the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randperm.h>

#include "opapi/dropout.h"
#include "opapi/kernel.h"

namespace emulator {
namespace {

constexpr int64_t kMaskBlock = 128;

// ATen's engine reads 32 bits of its seed, so both numbers are mixed into all of them.
at::Generator generator(uint64_t seed, uint64_t offset) {
  return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(seed) + offset));
}

// Under graph capture, the seed and the offset lie in device memory.
at::Generator generator(In seed, In offset, uint64_t within_graph) {
  return generator(seed.item<int64_t>(), offset.item<int64_t>() + within_graph);
}

void offsetIsAligned(const Call& call) {
  const auto parameters = call.op->parameters;
  const size_t offset = parameters.size() - (parameters.back().holdsTensors() ? 2 : 1);
  require(call.arguments[offset].word.integer % 4 == 0, kRefused,
          "the offset must be a multiple of 4");
}

// Values are drawn in logical order, whatever the strides.
Tensor fresh(In like) { return like.new_empty(like.sizes()); }

Tensor uniform(In like, double low, double high, at::Generator source) {
  if (like.is_floating_point()) return fresh(like).uniform_(low, high, source);
  return like.new_empty(like.sizes(), at::kDouble).uniform_(low, high, source).to(like.dtype());
}

Tensor makeMask(Ints shape, double dropped, at::Generator source) {
  const int64_t blocks = (c10::multiply_integers(shape) + kMaskBlock - 1) / kMaskBlock;
  const Tensor bits =
      at::empty({blocks * kMaskBlock / 8, 8}, at::kByte).bernoulli_(1 - dropped, source);
  return bits.bitwise_left_shift(at::arange(8, at::kByte)).sum(1, false, at::kByte);
}

Tensor applyMask(In x, In mask, double dropped) {
  return x * keptBy(mask, x.sizes()) * (dropped < 1 ? 1 / (1 - dropped) : 0);
}

}  // namespace

Tensor keptBy(In mask, Ints shape) {
  const int64_t count = c10::multiply_integers(shape);
  require(mask.numel() * 8 >= count, kRefused, "the mask is too short for ", shape.vec());
  const Tensor bits =
      mask.reshape({-1, 1}).bitwise_right_shift(at::arange(8, at::kByte)).bitwise_and(1);
  return bits.view(-1).narrow(0, 0, count).view(shape).to(at::kBool);
}

ACLNN(InplaceUniform, moves({REALS}),
      [](InOut x, double low, double high, uint64_t seed, uint64_t offset) {
        return uniform(x, low, high, generator(seed, offset));
      });
ACLNN(InplaceUniformTensor, moves({REALS, I64 | U64}).dense({1, 2}),
      [](InOut x, double low, double high, In seed, In offset, uint64_t within) {
        return uniform(x, low, high, generator(seed, offset, within));
      });
ACLNN(InplaceNormal, takes({FLOATS | F64}),
      [](InOut x, float mean, float deviation, int64_t seed, int64_t offset) {
        return fresh(x).normal_(mean, deviation, generator(seed, offset));
      });
ACLNN(InplaceNormalTensor, takes({REALS | BOOL, I64}),
      [](InOut x, float mean, float deviation, In seed, In offset, int64_t within) {
        return fresh(x).normal_(mean, deviation, generator(seed, offset, within));
      });
ACLNN(InplaceRandom, moves({STANDARD}),
      [](InOut x, int64_t low, int64_t high, int64_t seed, int64_t offset) {
        return at::randint(low, high, x.sizes(), generator(seed, offset), at::kLong)
            .to(x.scalar_type());
      });
ACLNN(InplaceRandomTensor, moves({STANDARD, I64}).dense({1, 2}),
      [](InOut x, int64_t low, int64_t high, In seed, In offset, int64_t within) {
        return at::randint(low, high, x.sizes(), generator(seed, offset, within), at::kLong)
            .to(x.scalar_type());
      });
ACLNN(SimThreadExponential, takes({FLOATS}).generated(),
      [](InOut x, int64_t, double rate, int64_t seed, int64_t offset) {
        return fresh(x).exponential_(rate, generator(seed, offset));
      });
ACLNN_TWINS(Bernoulli, moves({REALS | BOOL}).check(offsetIsAligned),
            [](In x, Scalar p, int64_t seed, int64_t offset, Out) {
              return fresh(x).bernoulli_(p.toDouble(), generator(seed, offset));
            });
ACLNN_TWINS(BernoulliTensor,
            moves({FLOATS | F64, F32 | F16 | F64, FLOATS | F64})
                .inPlace(INTS | F32 | F16 | F64 | BOOL)
                .check(offsetIsAligned),
            [](In x, In p, int64_t seed, int64_t offset, Out) {
              return fresh(x).bernoulli_(p, generator(seed, offset));
            });
ACLNN(Randperm, moves({REALS}), [](int64_t count, int64_t seed, int64_t offset, Out) {
  return at::randperm(count, generator(seed, offset), at::kLong);
});
ACLNN(Multinomial, takes({FLOATS | F64, I64}),
      [](In p, int64_t count, bool replace, int64_t seed, int64_t offset, Out) {
        return p.multinomial(count, replace, generator(seed, offset));
      });
ACLNN(MultinomialTensor, takes({FLOATS | F64, I64}),
      [](In p, int64_t count, bool replace, In seed, In offset, int64_t within, Out) {
        return p.multinomial(count, replace, generator(seed, offset, within));
      });
ACLNN_TWINS(RReluWithNoise, takes({FLOATS}),
            [](In x, InOut noise, Scalar low, Scalar high, bool training, int64_t seed,
               int64_t offset, Out) {
              if (!training) return at::leaky_relu(x, (low.toDouble() + high.toDouble()) / 2);
              return x * noise.copy_(
                             uniform(x, low.toDouble(), high.toDouble(), generator(seed, offset))
                                 .masked_fill(x > 0, 1));
            });

ACLNN(DropoutGenMask, moves({U8}).rank(0, 1),
      [](Ints shape, double dropped, int64_t seed, int64_t offset, Out) {
        return makeMask(shape, dropped, generator(seed, offset));
      });
ACLNN(DropoutGenMaskV2, moves({U8}).rank(0, 1),
      [](Ints shape, double dropped, int64_t seed, int64_t offset, Dtype, Out) {
        return makeMask(shape, dropped, generator(seed, offset));
      });
ACLNN(DropoutGenMaskV2Tensor, moves({I64, I64, U8}),
      [](Ints shape, double dropped, In seed, In offset, int64_t within, Dtype, Out) {
        return makeMask(shape, dropped, generator(seed, offset, within));
      });
ACLNN(DropoutDoMask, takes({FLOATS, U8, FLOATS}),
      [](In x, In mask, double dropped, Out) { return applyMask(x, mask, dropped); });
ACLNN(DropoutBackward, takes({FLOATS, U8, FLOATS}), [](In grad, In mask, double scale, Out) {
  return grad * keptBy(mask, grad.sizes()) * scale;
});
ACLNN(Dropout, takes({FLOATS, FLOATS, U8}),
      [](In x, double p, bool training, int64_t seed, int64_t offset, Out, Out) {
        const double dropped = training ? p : 0;
        const Tensor mask = makeMask(x.sizes(), dropped, generator(seed, offset));
        return std::tuple(applyMask(x, mask, dropped), mask);
      });

}  // namespace emulator
