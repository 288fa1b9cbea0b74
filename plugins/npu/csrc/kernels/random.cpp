// Random numbers and dropout.
#include <limits>

#include "kernel.h"

namespace npu {
namespace {

const auto InplaceUniform =
    aclnn<Ref, Double, Double, UnsignedSeed, UnsignedOffset>("InplaceUniform", kFloats);
const auto InplaceRandom = aclnn<Ref, Int, Int, Seed, Offset>("InplaceRandom", kReals);
const auto InplaceBernoulliTensor =
    aclnn<Ref, Aux, Seed, Offset>("InplaceBernoulliTensor", kIeeeFloats | kIntegers | kBool);
const auto DropoutGenMask =
    aclnn<Ints, Double, Seed, Offset, Dtype, Out>("DropoutGenMaskV2", kU8, 1);
const auto DropoutDoMask = aclnn<In, Aux, Double, Out>("DropoutDoMask", kCoreFloats);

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
  plan.call(InplaceRandom, {self, from, to.integer(random_limit(self))});
}

void random_below(Plan& plan, const Tensor& self, Value to) { random_between(plan, self, 0, to); }

void random_any(Plan& plan, const Tensor& self) {
  plan.call(InplaceRandom, {self, 0, random_limit(self)});
}

void bernoulli(Plan& plan, const Tensor& self, const Tensor& p) {
  decline_if(!p.is(kFloats), "the probabilities are not floating-point");
  Tensor probabilities = p.is(kBf16) ? plan.as(DH_FLOAT32, p) : p;
  plan.call(InplaceBernoulliTensor, {self, probabilities.expanded(self.sizes)});
}

// -log(1 - u) / rate, computed in float32 at least, where 1 - u is never 0.
void exponential(Plan& plan, const Tensor& self, double rate) {
  decline_if(!self.is(kFloats) || !(rate > 0), "the dtype or the rate is invalid");
  Tensor sample = plan.staged(self.is(kF64) ? DH_FLOAT64 : DH_FLOAT32, self);
  plan.call(InplaceUniform, {sample, 0.0, 1.0});
  plan.call(Muls, {sample, -1.0, sample});
  plan.call(Log1p, {sample, sample});
  plan.call(Muls, {sample, -1 / rate, sample});
  plan.copy(self, sample);
}

// CANN's mask is one bit an element. torch's bool mask is what it leaves of a tensor of ones.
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
  constexpr int64_t kMaskAlignment = 128;
  int64_t bytes = (input.numel() + kMaskAlignment - 1) / kMaskAlignment * kMaskAlignment / 8;
  Tensor bits = plan.scratch(DH_UINT8, {bytes});
  decline_if(!input.is(DropoutDoMask->dtypes), "CANN's dropout does not take this dtype");
  plan.call(DropoutGenMask, {input.at_least_1d().sizes, p, facts(input.dtype).acl, bits});
  plan.call(DropoutDoMask, {input, bits, p, out});
  Tensor kept = plan.full(DH_FLOAT16, input.sizes, 1);
  plan.call(DropoutDoMask, {kept, bits, p, kept});
  plan.call(NeScalar, {kept, 0, mask});
}

void dropout_backward(Plan& plan, Value grad_output, Value mask, Value scale) {
  Tensor out = plan.out();
  plan.call(Mul, {grad_output, mask, out});
  plan.call(Muls, {out, scale, out});
}

const Kernels kernels{
    {"aten::uniform_", "self from to generator", kStrided, InplaceUniform},
    {"aten::normal_", "self mean std generator", kStrided,
     aclnn<Ref, Float, Float, Seed, Offset>("InplaceNormal", kFloats)},
    {"aten::exponential_", "self lambd generator", kStrided, exponential},
    {"aten::random_", "self generator", kStrided, random_any},
    {"aten::random_.to", "self to generator", kStrided, random_below},
    {"aten::random_.from", "self from to generator", kStrided, random_between},
    {"aten::bernoulli_.float", "self p generator", kStrided,
     aclnn<Ref, Scalar, Seed, Offset>("InplaceBernoulli", kReals)},
    {"aten::bernoulli_.Tensor", "self p generator", kStrided, bernoulli},
    {"aten::randperm.generator_out", "n generator", kStrided,
     aclnn<Int, Seed, Offset, Out>("Randperm", kNumbers)},
    {"aten::multinomial", "self num_samples replacement generator", kStrided,
     aclnn<In, Int, Flag, Seed, Offset, AuxOut>("Multinomial", kFloats)},
    {"aten::native_dropout", "input p train", kStrided, dropout},
    {"aten::native_dropout_backward", "grad_output mask scale", kStrided, dropout_backward},
};

}  // namespace
}  // namespace npu
