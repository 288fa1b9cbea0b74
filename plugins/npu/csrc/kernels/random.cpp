// Random numbers and dropout.
#include <limits>

#include "kernel.h"

namespace npu {
namespace {

const auto InplaceUniform =
    aclnn<Ref, Double, Double, UnsignedSeed, UnsignedOffset>("InplaceUniform", kFloats);
const auto InplaceRandom = aclnn<Ref, Int, Int, Seed, Offset>("InplaceRandom", kReals);
const auto DropoutGenMask =
    aclnn<Ints, Double, Seed, Offset, Dtype, Out>("DropoutGenMaskV2", kU8, 1);
const auto DropoutDoMask = aclnn<In, Aux, Double, Out>("DropoutDoMask", kCoreFloats);

const auto InplaceBernoulli = aclnn<Ref, Scalar, Seed, Offset>("InplaceBernoulli", kReals);
const auto InplaceNormal = aclnn<Ref, Float, Float, Seed, Offset>("InplaceNormal", kFloats);
const auto Multinomial = aclnn<In, Int, Flag, Seed, Offset, AuxOut>("Multinomial", kFloats);

// Their twins for graphs, which read the seed and the offset from the card.
const auto UniformInGraph =
    aclnn<Ref, Double, Double, Aux, Aux, UnsignedOffset>("InplaceUniformTensor", kFloats);
const auto NormalInGraph =
    aclnn<Ref, Float, Float, Aux, Aux, Offset>("InplaceNormalTensor", kFloats);
const auto RandomInGraph = aclnn<Ref, Int, Int, Aux, Aux, Offset>("InplaceRandomTensor", kReals);
const auto MultinomialInGraph =
    aclnn<In, Int, Flag, Aux, Aux, Offset, AuxOut>("MultinomialTensor", kFloats);
const auto DropoutGenMaskInGraph =
    aclnn<Ints, Double, Aux, Aux, Offset, Dtype, Out>("DropoutGenMaskV2Tensor", kU8, 1);

// The card draws in float32, from float32 parameters. So float64 gets a standard draw, and then
// its own scale and shift.
void scale_and_shift(Plan& plan, const Tensor& self, double scale, double shift) {
  plan.call(Muls, {self, scale, self});
  plan.call(Adds, {self, shift, 1, self});
}

void uniform(Plan& plan, const Tensor& self, double from, double to) {
  if (self.is(kF64) && (from != 0 || to != 1)) {
    uniform(plan, self, 0, 1);
    return scale_and_shift(plan, self, to - from, from);
  }
  if (!plan.is_captured()) return plan.call(InplaceUniform, {self, from, to});
  auto [seed, offset] = plan.generator_in_graph();
  seed.dtype = offset.dtype = DH_UINT64;
  plan.call(UniformInGraph, {self, from, to, seed, offset});
}

void normal(Plan& plan, const Tensor& self, double mean, double deviation) {
  if (self.is(kF64) && (mean != 0 || deviation != 1)) {
    normal(plan, self, 0, 1);
    return scale_and_shift(plan, self, deviation, mean);
  }
  if (!plan.is_captured()) return plan.call(InplaceNormal, {self, mean, deviation});
  auto [seed, offset] = plan.generator_in_graph();
  plan.call(NormalInGraph, {self, mean, deviation, seed, offset});
}

void integers_below(Plan& plan, const Tensor& self, int64_t to) {
  if (!plan.is_captured()) return plan.call(InplaceRandom, {self, 0, to});
  auto [seed, offset] = plan.generator_in_graph();
  plan.call(RandomInGraph, {self, 0, to, seed, offset});
}

// CANN draws a float32 and cuts it toward zero, or for bool rounds it. That is fair only for a
// short range that starts at 0. At the longest, a value is at most a sixteenth likelier than
// another.
void integers(Plan& plan, const Tensor& self, int64_t from, int64_t to) {
  constexpr uint64_t kLongestRange = 1 << 20;
  decline_if(from >= to || uint64_t(to) - uint64_t(from) > kLongestRange,
             "CANN draws integers through float32, which is too coarse for this range");
  if (from == 0 && !self.is(kBool)) return integers_below(plan, self, to);
  decline_if(!self.is(kReals), "CANN draws no integers of this dtype");
  Tensor drawn = plan.staged(self.is(kI32) ? DH_INT32 : DH_INT64, self);
  integers_below(plan, drawn, to - from);
  if (from != 0) plan.call(Adds, {drawn, from, 1, drawn});
  plan.copy(self, drawn);
}

// For more than a few weights CANN computes in their own dtype, which in half precision overflows.
// With replacement it then gives all rows the same draws, and may step past the last category.
void multinomial(Plan& plan, Tensor self, int64_t count, bool replace) {
  constexpr int64_t kFewWeights = 5000;
  if (self.numel() > kFewWeights) {
    decline_if(replace && count > 1, "CANN's draws from so many weights are not independent");
    if (self.is(kF16 | kBf16)) self = plan.as(DH_FLOAT32, self);
  }
  if (!plan.is_captured()) return plan.call(Multinomial, {self, count, replace, plan.out()});
  auto [seed, offset] = plan.generator_in_graph();
  plan.call(MultinomialInGraph, {self, count, replace, seed, offset, plan.out()});
}

void dropout_bits(Plan& plan, const Tensor& input, double p, const Tensor& bits) {
  Dims sizes = input.at_least_1d().sizes;
  acl::DataType dtype = facts(input.dtype).acl;
  if (!plan.is_captured()) return plan.call(DropoutGenMask, {sizes, p, dtype, bits});
  auto [seed, offset] = plan.generator_in_graph();
  plan.call(DropoutGenMaskInGraph, {sizes, p, seed, offset, dtype, bits});
}

// CANN's mask is one bit an element, in blocks of 128.
int64_t mask_bits(int64_t count) { return (count + 127) / 128 * 128; }

Tensor new_dropout_bits(Plan& plan, const Tensor& input, double p) {
  Tensor bits = plan.scratch(DH_UINT8, {mask_bits(input.numel()) / 8});
  dropout_bits(plan, input, p, bits);
  return bits;
}

// torch's mask is what those bits leave of a tensor of ones.
void unpack_bits(Plan& plan, const Tensor& bits, double p, const Tensor& mask) {
  Tensor kept = plan.full(DH_FLOAT16, mask.sizes, 1), flags = plan.staged(DH_BOOL, mask);
  plan.call(DropoutDoMask, {kept, bits, p, kept});
  plan.call(NeScalar, {kept, 0, flags});
  plan.copy(mask, flags);
}

// CANN's Bernoulli has no twin for graphs, and a seed must give the same draws in and out of one:
// a checkpointed block may run eagerly and be recomputed by a replay.
void bernoulli(Plan& plan, const Tensor& self, const Tensor& p) {
  decline_if(!p.is(kFloats), "the probabilities are not floating-point");
  Tensor sample = plan.scratch(DH_FLOAT32, self.sizes), drawn = plan.staged(DH_BOOL, self);
  uniform(plan, sample, 0, 1);
  plan.call(LtTensor, {sample, plan.as(DH_FLOAT32, p), drawn});
  plan.copy(self, drawn);
}

// With one probability, CANN's Bernoulli draws a dropout mask, and that has a twin.
void bernoulli_number(Plan& plan, const Tensor& self, double p) {
  if (!(0 < p && p < 1)) return bernoulli(plan, self, plan.full(DH_FLOAT32, {}, p));
  if (!plan.is_captured()) return plan.call(InplaceBernoulli, {self, p});
  Tensor like = self;
  like.dtype = DH_FLOAT32;
  unpack_bits(plan, new_dropout_bits(plan, like, 1 - p), 1 - p, self);
}

// One past the largest value of random_(): all integers up to it are exact in the dtype.
int64_t random_limit(const Tensor& self) {
  int digits = self.is(kBool)   ? 1
               : self.is(kU8)   ? 8
               : self.is(kBf16) ? 8
               : self.is(kF16)  ? 11
               : self.is(kF32)  ? 24
               : self.is(kF64)  ? 53
                                : 8 * facts(self.dtype).size - 1;
  if (digits == 63) return std::numeric_limits<int64_t>::max();
  return (int64_t{1} << digits) + (self.is(kFloats) ? 1 : 0);
}

void random_between(Plan& plan, const Tensor& self, int64_t from, Value to) {
  integers(plan, self, from, to.integer(random_limit(self)));
}

void random_below(Plan& plan, const Tensor& self, Value to) { random_between(plan, self, 0, to); }

void random_any(Plan& plan, const Tensor& self) { integers(plan, self, 0, random_limit(self)); }

// -log(1 - u) / rate, computed in float32 at least. Samplers divide by it, so u starts above 0, at
// the least number that float16 holds.
void exponential(Plan& plan, const Tensor& self, double rate) {
  decline_if(!self.is(kFloats) || !(rate > 0), "the dtype or the rate is invalid");
  Tensor sample = plan.staged(self.is(kF64) ? DH_FLOAT64 : DH_FLOAT32, self);
  uniform(plan, sample, 0, 1);
  plan.call(ClampMin, {sample, self.is(kF64) ? 0x1p-53 : 0x1p-24, sample});
  plan.call(Muls, {sample, -1.0, sample});
  plan.call(Log1p, {sample, sample});
  plan.call(Muls, {sample, -1 / rate, sample});
  plan.copy(self, sample);
}

void dropout(Plan& plan, const Tensor& input, double p, Value train) {
  Tensor out = plan.out(), mask = plan.out(1);
  if (!train.integer(true) || p == 0) {
    plan.copy(out, input);
    return plan.fill(mask, true);
  }
  if (p == 1) {
    plan.call(Muls, {input, 0.0, out});
    return plan.fill(mask, false);
  }
  decline_if(!input.is(DropoutDoMask->dtypes), "CANN's dropout does not take this dtype");
  Tensor bits = new_dropout_bits(plan, input, p);
  plan.call(DropoutDoMask, {input, bits, p, out});
  unpack_bits(plan, bits, p, mask);
}

// The bits alone, for flash attention.
void dropout_mask(Plan& plan, Tensor weights, int64_t count, double keep_prob) {
  decline_if(count == 0 || !weights.is(kCoreFloats), "CANN's attention has no use for this mask");
  weights.sizes = {mask_bits(count)};
  Tensor bits = plan.make_output(DH_UINT8, {weights.sizes[0] / 8});
  dropout_bits(plan, weights, 1 - keep_prob, bits);
}

void dropout_backward(Plan& plan, Value grad_output, Value mask, Value scale) {
  Tensor out = plan.out();
  plan.call(Mul, {grad_output, mask, out});
  plan.scale(out, out, scale);
}

const Kernels kernels{
    {"aten::uniform_", "self from to generator", kStrided, uniform},
    {"aten::normal_", "self mean std generator", kStrided, normal},
    {"aten::exponential_", "self lambd generator", kStrided, exponential},
    {"aten::random_", "self generator", kStrided, random_any},
    {"aten::random_.to", "self to generator", kStrided, random_below},
    {"aten::random_.from", "self from to generator", kStrided, random_between},
    {"aten::bernoulli_.float", "self p generator", kStrided, bernoulli_number},
    {"aten::bernoulli_.Tensor", "self p generator", kStrided, bernoulli},
    {"aten::randperm.generator_out", "n generator", kStrided,
     aclnn<Int, Seed, Offset, Out>("Randperm", kNumbers)},
    {"aten::multinomial", "self num_samples replacement generator", kStrided, multinomial},
    {"aten::native_dropout", "input p train", kStrided, dropout},
    {"npu::_dropout_mask", "like count keep_prob", kOwnOutputs, dropout_mask},
    {"aten::native_dropout_backward", "grad_output mask scale", kStrided, dropout_backward},
};

}  // namespace
}  // namespace npu
