// Pointwise operators of one tensor.
#include <cfloat>

#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kInexact = kFloats | kComplex;

const auto NanToNum = aclnn<In, Float, Float, Float, Out>("NanToNum", kCoreFloats);
const auto Sign = aclnn<In, Out>("Sign", kFloats | kIndices | kBool | kComplex);
const auto Signbit = aclnn<In, AuxOut>("Signbit", kIntegers | kBool);

Kernel unary(const char* op, const char* name, Dtypes dtypes) {
  return {op, "self", kPointwise, aclnn<In, Out>(name, dtypes)};
}

void round_floats(Plan& plan, const Tensor& self) {
  self.is(kIntegers) ? plan.copy(plan.out(), self) : in_schema_order(plan);
}

Kernel rounding(const char* op, const char* name, Dtypes dtypes) {
  return {op, "self", kPointwise, round_floats, aclnn<In, Out>(name, dtypes)};
}

void test_floats(Plan& plan, const Tensor& self) {
  self.is(kIntegers | kBool) ? plan.fill(plan.out(), false) : in_schema_order(plan);
}

Kernel float_test(const char* op, const char* name, Dtypes dtypes) {
  return {op, "self", kPointwise, test_floats, aclnn<In, AuxOut>(name, dtypes)};
}

// On an A2 Signbit is `x < 0`, which misses -0 and a NaN's sign. It finds them in the bits.
void signbit(Plan& plan, Tensor self) {
  if (self.is(kFloats)) self.dtype = self.is(kF64) ? DH_INT64 : self.is(kF32) ? DH_INT32 : DH_INT16;
  plan.call(Signbit, {self, plan.out()});
}

void isnan(Plan& plan, const Tensor& self) { plan.call(NeTensor, {self, self, plan.out()}); }

void nan_to_num(Plan& plan, const Tensor& self, double nan, Value posinf, Value neginf) {
  if (self.is(kIntegers | kBool)) return plan.copy(plan.out(), self);
  double largest = self.is(kF16) ? 65504 : self.is(kBf16) ? 0x1.fep127 : FLT_MAX;
  plan.call(NanToNum, {self, nan, posinf.real(largest), neginf.real(-largest), plan.out()});
}

// Logit's gradient is the only one that takes the input before the gradient.
void logit_backward(Plan& plan, Value grad_output, Value self, Value eps) {
  plan.call_listed(plan.kernel.aclnn, {self, grad_output, eps.real(-1), plan.out()});
}

const Kernels kernels{
    {"aten::abs", "self", kPointwise, Abs},
    unary("aten::neg", "Neg", kFloats | kI8 | kIndices | kComplex),
    unary("aten::bitwise_not", "BitwiseNot", kIntegers | kBool),
    unary("aten::reciprocal", "Reciprocal", kInexact),
    {"aten::sqrt", "self", kPointwise, Sqrt},
    {"aten::rsqrt", "self", kPointwise, Rsqrt},
    {"aten::sign", "self", kPointwise, Sign},
    {"aten::sgn", "self", kPointwise, Sign},

    {"aten::exp", "self", kPointwise, Exp},
    unary("aten::exp2", "Exp2", kFloats),
    unary("aten::expm1", "Expm1", kCoreFloats),
    {"aten::log", "self", kPointwise, Log},
    unary("aten::log2", "Log2", kInexact),
    unary("aten::log10", "Log10", kCoreFloats | kComplex),
    {"aten::log1p", "self", kPointwise, Log1p},

    unary("aten::sin", "Sin", kInexact),
    unary("aten::cos", "Cos", kInexact),
    unary("aten::tan", "Tan", kInexact),
    unary("aten::asin", "Asin", kIeeeFloats),
    unary("aten::acos", "Acos", kIeeeFloats),
    unary("aten::atan", "Atan", kFloats),
    unary("aten::sinh", "Sinh", kInexact),
    unary("aten::cosh", "Cosh", kIeeeFloats),
    unary("aten::tanh", "Tanh", kCoreFloats),
    unary("aten::asinh", "Asinh", kIeeeFloats),
    unary("aten::acosh", "Acosh", kIeeeFloats),
    unary("aten::atanh", "Atanh", kIeeeFloats),
    // CANN would round pi * x to a 16-bit float, which loses the angle or overflows.
    unary("aten::sinc", "Sinc", kF32 | kF64),

    unary("aten::erf", "Erf", kIeeeFloats),
    unary("aten::erfc", "Erfc", kIeeeFloats),
    unary("aten::erfinv", "Erfinv", kCoreFloats),
    unary("aten::lgamma", "Lgamma", kIeeeFloats),
    unary("aten::digamma", "Digamma", kIeeeFloats),
    {"aten::logit", "self eps", kPointwise, in_schema_order_or_negative,
     aclnn<In, Double, Out>("Logit", kCoreFloats).generated()},
    {"aten::logit_backward", "grad_output self eps", kStrided, logit_backward,
     aclnn<In, In, Double, Out>("LogitGrad", kCoreFloats).generated()},

    rounding("aten::ceil", "Ceil", kFloats),
    rounding("aten::floor", "Floor", kFloats),
    rounding("aten::round", "Round", kFloats),
    rounding("aten::trunc", "Trunc", kCoreFloats),
    unary("aten::frac", "Frac", kCoreFloats),
    {"aten::round.decimals", "self decimals", kPointwise,
     aclnn<In, Int, Out>("RoundDecimals", kFloats)},

    {"aten::logical_not", "self", kPointwise, aclnn<In, AuxOut>("LogicalNot", kReals)},
    {"aten::signbit", "self", kPointwise, signbit},
    float_test("aten::isposinf", "IsPosInf", kCoreFloats),
    float_test("aten::isneginf", "IsNegInf", kCoreFloats),
    {"aten::isnan", "self", kPointwise, isnan},
    {"aten::nan_to_num", "self nan posinf neginf", kPointwise, nan_to_num},
};

}  // namespace
}  // namespace npu
