// Random numbers. An operator has no state: its values follow from the seed and the offset, and
// are neither a card's nor the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Dispatch.h>
#include <ATen/native/DistributionTemplates.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/randperm.h>
#include <ATen/ops/searchsorted.h>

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

// Where the values for `out` are drawn: in place, if its elements lie in that order.
Tensor inOrder(In out) { return out.is_contiguous() ? out : fresh(out); }

// The card's generator has nothing wider than float32, for its bounds or its values. They are
// drawn a piece at a time, so that filling a large weight takes no further memory.
template <class Draw>
Tensor fromFloats(In out, Draw draw) {
  // ATen draws normal numbers in blocks of 16. With no short last piece, the cuts change nothing.
  constexpr int64_t kPiece = 1 << 14;
  const Tensor result = inOrder(out), flat = result.view(-1);
  for (int64_t done = 0, count; done < flat.numel(); done += count) {
    count = flat.numel() - done < 2 * kPiece ? flat.numel() - done : kPiece;
    flat.narrow(0, done, count).copy_(draw(at::empty({count}, at::kFloat)));
  }
  return result;
}

Tensor uniform(In out, double low, double high, at::Generator source) {
  const auto draw = [&](In piece) { return piece.uniform_(float(low), float(high), source); };
  return at::isReducedFloatingType(out.scalar_type()) ? draw(inOrder(out)) : fromFloats(out, draw);
}

Tensor gaussian(In out, float mean, float deviation, at::Generator source) {
  return fromFloats(out, [&](In piece) { return piece.normal_(mean, deviation, source); });
}

// Integers are uniform floats, cut toward zero. For bool they are rounded instead.
Tensor wholeNumbers(In out, int64_t low, int64_t high, at::Generator source) {
  // As in torch, the bounds move inward to where no draw can round past them.
  if (out.is_floating_point()) {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, out.scalar_type(), "random", [&] {
      low = at::native::templates::update_from<scalar_t>(low);
      high = at::native::templates::update_to<scalar_t>(high);
    });
  }
  return fromFloats(out, [&](In piece) {
    piece.uniform_(float(low), float(high), source);
    return (out.scalar_type() == at::kBool ? piece.round() : piece).to(at::kLong);
  });
}

// For many weights, phase one builds the sampler from other operators, in the weights' own dtype.
// With replacement, all rows then share one list of draws.
Tensor drawCategories(In weights, int64_t count, bool replace, at::Generator source) {
  constexpr int64_t kMostForAiCpu = 5000;
  if (weights.numel() <= kMostForAiCpu) {
    return weights.to(at::kDouble).multinomial(count, replace, source);
  }
  if (!replace || count == 1) {
    const Tensor times = at::empty(weights.sizes(), at::kFloat).exponential_(1, source);
    const Tensor race = weights / times.to(weights.dtype());
    return count == 1 ? race.argmax(-1, true) : std::get<1>(race.topk(count));
  }
  Shape shape = weights.sizes().vec();
  shape.back() = count;
  const Tensor draws = at::empty({count}, at::kFloat).uniform_(0, 1, source).to(weights.dtype());
  return at::searchsorted((weights / weights.sum(-1, true)).cumsum(-1), draws.expand(shape), false,
                          true);
}

void realBoundsAreOrdered(const Call& call) {
  require(!(call.arguments[1].word.real > call.arguments[2].word.real), kRefused,
          "from is above to");
}

void wholeBoundsAreOrdered(const Call& call) {
  require(call.arguments[1].word.integer < call.arguments[2].word.integer, kRefused,
          "from is not below to");
}

void categoriesSuffice(const Call& call) {
  const int64_t count = call.arguments[1].word.integer, categories = call.tensor(0).shape.back();
  require(
      count > 0 && categories <= 1 << 24 && (call.arguments[2].word.integer || count <= categories),
      kRefused, "cannot draw ", count, " of ", categories, " categories");
}

int64_t dropoutMaskBytes(int64_t count) {
  return (count + kMaskBlock - 1) / kMaskBlock * kMaskBlock / 8;
}

void dropoutMaskFits(const Call& call) {
  const int64_t bytes = dropoutMaskBytes(product(call.arguments[0].integers));
  require(call.tensors.back().numel() == bytes, kRefused, "the mask must have ", bytes, " bytes");
}

void dropoutMaskCovers(const Call& call) {
  const int64_t bytes = dropoutMaskBytes(call.tensor(0).numel());
  require(call.tensor(1).numel() >= bytes, kRefused, "the mask must have ", bytes, " bytes");
}

// Each of these holds a task of the card's generator, or runs on the AI CPU.
constexpr Limits drawing(std::initializer_list<Dtypes> sets) { return moves(sets).once(); }

Tensor makeMask(Ints shape, double dropped, at::Generator source) {
  const Tensor mask = at::empty({dropoutMaskBytes(product(shape))}, at::kByte);
  const Tensor bits = at::empty({mask.numel(), 8}, at::kByte).bernoulli_(1 - dropped, source);
  const uint8_t* bit = bits.const_data_ptr<uint8_t>();
  for (uint8_t& byte : std::span(mask.data_ptr<uint8_t>(), mask.numel())) {
    byte = 0;
    for (int place = 0; place < 8; ++place) byte |= *bit++ << place;
  }
  return mask;
}

Tensor applyMask(In x, In mask, double dropped) {
  return keptBy(mask, x.sizes()).to(x.dtype()).mul_(x).mul_(dropped < 1 ? 1 / (1 - dropped) : 0);
}

}  // namespace

Tensor keptBy(In mask, Ints shape) {
  const int64_t count = c10::multiply_integers(shape);
  require(mask.numel() * 8 >= count, kRefused, "the mask is too short for ", shape.vec());
  const Tensor bytes = mask.contiguous(), kept = at::empty(shape, at::kBool);
  const uint8_t* from = bytes.const_data_ptr<uint8_t>();
  bool* to = kept.data_ptr<bool>();
  for (int64_t i = 0; i < count; ++i) to[i] = from[i >> 3] >> (i & 7) & 1;
  return kept;
}

ACLNN(InplaceUniform, drawing({REALS}).check(realBoundsAreOrdered),
      [](InOut x, double low, double high, uint64_t seed, uint64_t offset) {
        return uniform(x, low, high, generator(seed, offset));
      });
ACLNN(InplaceUniformTensor, drawing({REALS, I64 | U64}).dense({1, 2}).check(realBoundsAreOrdered),
      [](InOut x, double low, double high, In seed, In offset, uint64_t within) {
        return uniform(x, low, high, generator(seed, offset, within));
      });
ACLNN(InplaceNormal, drawing({FLOATS | F64}),
      [](InOut x, float mean, float deviation, int64_t seed, int64_t offset) {
        return gaussian(x, mean, deviation, generator(seed, offset));
      });
ACLNN(InplaceNormalTensor, drawing({REALS | BOOL, I64}),
      [](InOut x, float mean, float deviation, In seed, In offset, int64_t within) {
        return gaussian(x, mean, deviation, generator(seed, offset, within));
      });
ACLNN(InplaceRandom, drawing({STANDARD}).check(wholeBoundsAreOrdered),
      [](InOut x, int64_t low, int64_t high, int64_t seed, int64_t offset) {
        return wholeNumbers(x, low, high, generator(seed, offset));
      });
ACLNN(InplaceRandomTensor, drawing({STANDARD, I64}).dense({1, 2}).check(wholeBoundsAreOrdered),
      [](InOut x, int64_t low, int64_t high, In seed, In offset, int64_t within) {
        return wholeNumbers(x, low, high, generator(seed, offset, within));
      });
ACLNN(SimThreadExponential, takes({FLOATS}).generated(),
      [](InOut x, int64_t, double rate, int64_t seed, int64_t offset) {
        return inOrder(x).exponential_(rate, generator(seed, offset));
      });
ACLNN_TWINS(
    Bernoulli, drawing({REALS | BOOL}).check(offsetIsAligned),
    [](In x, Scalar p, int64_t seed, int64_t offset, Out out) {
      const bool alike = out.dtype() == x.dtype() && out.sizes() == x.sizes();
      return (alike ? inOrder(out) : fresh(x)).bernoulli_(p.toDouble(), generator(seed, offset));
    });
ACLNN_TWINS(BernoulliTensor,
            drawing({FLOATS | F64, F32 | F16 | F64, FLOATS | F64})
                .inPlace(INTS | F32 | F16 | F64 | BOOL)
                .check(offsetIsAligned),
            [](In x, In p, int64_t seed, int64_t offset, Out) {
              return fresh(x).bernoulli_(p, generator(seed, offset));
            });
ACLNN(Randperm, drawing({REALS}).rank(1, 1), [](int64_t count, int64_t seed, int64_t offset, Out) {
  return at::randperm(count, generator(seed, offset), at::kLong);
});
ACLNN(Multinomial, drawing({FLOATS | F64, I64}).rank(1, 2).check(categoriesSuffice),
      [](In p, int64_t count, bool replace, int64_t seed, int64_t offset, Out) {
        return drawCategories(p, count, replace, generator(seed, offset));
      });
ACLNN(MultinomialTensor, drawing({FLOATS | F64, I64}).rank(1, 2).check(categoriesSuffice),
      [](In p, int64_t count, bool replace, In seed, In offset, int64_t within, Out) {
        return drawCategories(p, count, replace, generator(seed, offset, within));
      });
ACLNN_TWINS(RReluWithNoise, takes({FLOATS}),
            [](In x, InOut noise, Scalar low, Scalar high, bool training, int64_t seed,
               int64_t offset, Out) {
              if (!training) return at::leaky_relu(x, (low.toDouble() + high.toDouble()) / 2);
              return x * noise.copy_(uniform(fresh(x), low.toDouble(), high.toDouble(),
                                             generator(seed, offset))
                                         .masked_fill(x > 0, 1));
            });

ACLNN(DropoutGenMask, drawing({U8}).rank(0, 1).check(dropoutMaskFits),
      [](Ints shape, double dropped, int64_t seed, int64_t offset, Out) {
        return makeMask(shape, dropped, generator(seed, offset));
      });
ACLNN(DropoutGenMaskV2, drawing({U8}).rank(0, 1).check(dropoutMaskFits),
      [](Ints shape, double dropped, int64_t seed, int64_t offset, Dtype, Out) {
        return makeMask(shape, dropped, generator(seed, offset));
      });
ACLNN(DropoutGenMaskV2Tensor, drawing({I64, I64, U8}).check(dropoutMaskFits),
      [](Ints shape, double dropped, In seed, In offset, int64_t within, Dtype, Out) {
        return makeMask(shape, dropped, generator(seed, offset, within));
      });
ACLNN(DropoutDoMask, takes({FLOATS, U8, FLOATS}).check(dropoutMaskCovers),
      [](In x, In mask, double dropped, Out) { return applyMask(x, mask, dropped); });
ACLNN(DropoutBackward, takes({FLOATS, U8, FLOATS}), [](In grad, In mask, double scale, Out) {
  return grad * keptBy(mask, grad.sizes()) * scale;
});
ACLNN(Dropout, takes({FLOATS, FLOATS, U8}).once(),
      [](In x, double p, bool training, int64_t seed, int64_t offset, Out, Out) {
        const double dropped = training ? p : 0;
        const Tensor mask = makeMask(x.sizes(), dropped, generator(seed, offset));
        return std::tuple(applyMask(x, mask, dropped), mask);
      });

LEGACY(StatelessRandomNormalV2, "", takes({I64, U64, U64, I32, FLOATS | F64}),
       [](In, In key, In counter, In, Out out) {
         return gaussian(out, 0, 1, generator(key.view(at::kLong), counter.view(at::kLong)[1], 0));
       });

}  // namespace emulator
