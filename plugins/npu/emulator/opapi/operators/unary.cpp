// Pointwise functions of one tensor.
#include <ATen/ops/abs.h>
#include <ATen/ops/acos.h>
#include <ATen/ops/acosh.h>
#include <ATen/ops/asin.h>
#include <ATen/ops/asinh.h>
#include <ATen/ops/atan.h>
#include <ATen/ops/atanh.h>
#include <ATen/ops/bitwise_not.h>
#include <ATen/ops/ceil.h>
#include <ATen/ops/cos.h>
#include <ATen/ops/cosh.h>
#include <ATen/ops/digamma.h>
#include <ATen/ops/erf.h>
#include <ATen/ops/erfc.h>
#include <ATen/ops/erfinv.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/exp2.h>
#include <ATen/ops/expm1.h>
#include <ATen/ops/floor.h>
#include <ATen/ops/frac.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/isinf.h>
#include <ATen/ops/isneginf.h>
#include <ATen/ops/isposinf.h>
#include <ATen/ops/lgamma.h>
#include <ATen/ops/log.h>
#include <ATen/ops/log10.h>
#include <ATen/ops/log1p.h>
#include <ATen/ops/log2.h>
#include <ATen/ops/logical_not.h>
#include <ATen/ops/logit_backward.h>
#include <ATen/ops/neg.h>
#include <ATen/ops/real.h>
#include <ATen/ops/reciprocal.h>
#include <ATen/ops/round.h>
#include <ATen/ops/rsqrt.h>
#include <ATen/ops/sgn.h>
#include <ATen/ops/sigmoid.h>
#include <ATen/ops/sin.h>
#include <ATen/ops/sinh.h>
#include <ATen/ops/sqrt.h>
#include <ATen/ops/tan.h>
#include <ATen/ops/tanh.h>
#include <ATen/ops/trunc.h>

#include <numbers>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

template <Tensor& (*function)(Tensor&, In)>
void unary(In x, Out out) {
  function(out, x);
}

// A negative eps stands for none.
std::optional<double> clamping(double eps) { return eps < 0 ? std::nullopt : std::optional(eps); }

void givesMagnitudeDtype(const Call& call) {
  const DataType input = call.tensors[0].dtype;
  agree::withDtype(call.tensors[1], input == kComplex64 ? kFloat : input);
}

void givesFloatForIntegers(const Call& call) {
  const DataType input = call.tensors[0].dtype;
  agree::withDtype(call.tensors.back(), only(input) & (INTS | BOOL) ? kFloat : input);
}

}  // namespace

ACLNN(Abs,
      pointwise({REALS | BOOL | C64, REALS | BOOL})
          .check(givesMagnitudeDtype)
          .check(agree::endsInFormat)
          .aiCpu(F64 | I8 | I16),
      unary<at::abs_out>);
ACLNN_TWINS(Acos, pointwise({INTS | FLOATS | F64 | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::acos_out>);
ACLNN_TWINS(Acosh, pointwise({FLOATS | F64}), unary<at::acosh_out>);
ACLNN_TWINS(Asin, pointwise({INTS | FLOATS | F64 | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::asin_out>);
ACLNN_TWINS(Asinh, pointwise({INTS | FLOATS | F64 | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::asinh_out>);
ACLNN_TWINS(Atan, pointwise({REALS | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::atan_out>);
ACLNN_TWINS(Atanh, pointwise({INTS | FLOATS | F64 | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::atanh_out>);
ACLNN_TWINS(Ceil, pointwise({FLOATS | F64}).check(agree::allInDtype), unary<at::ceil_out>);
ACLNN_TWINS(Cos,
            pointwise({STANDARD, FLOATS | COMPLEX | F64})
                .inPlace(FLOATS | COMPLEX | F64)
                .aiCpu(F64 | COMPLEX),
            unary<at::cos_out>);
ACLNN_TWINS(Cosh, pointwise({FLOATS | F64}), unary<at::cosh_out>);
ACLNN(Digamma,
      pointwise({F16 | F32 | F64}).check(agree::allInDtype).check(agree::endsInFormat).once(),
      unary<at::digamma_out>);
ACLNN_TWINS(Erf, pointwise({FLOATS | F64 | I64 | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::erf_out>);
ACLNN_TWINS(Erfc, pointwise({FLOATS | F64 | I64 | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::erfc_out>);
ACLNN_TWINS(Erfinv, pointwise({FLOATS | INTS | BOOL, FLOATS}).inPlace(FLOATS),
            unary<at::erfinv_out>);
ACLNN_TWINS(Exp,
            pointwise({FLOATS | COMPLEX | F64 | I64 | BOOL, FLOATS | COMPLEX | F64})
                .inPlace(FLOATS | COMPLEX | F64)
                .aiCpu(F64 | COMPLEX),
            unary<at::exp_out>);
ACLNN_TWINS(Exp2, pointwise({REALS | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::exp2_out>);
ACLNN_TWINS(Expm1, pointwise({FLOATS | I64 | BOOL, FLOATS | F64}).inPlace(FLOATS),
            unary<at::expm1_out>);
ACLNN_TWINS(Floor, pointwise({REALS | WIDE_UINTS}).check(agree::allInDtype), unary<at::floor_out>);
ACLNN_TWINS(Frac, pointwise({FLOATS | INTS}).check(agree::allInDtype), unary<at::frac_out>);
ACLNN(Lgamma,
      pointwise({F32 | F16 | F64}).check(agree::allInDtype).check(agree::endsInFormat).once(),
      unary<at::lgamma_out>);
ACLNN_TWINS(
    Log,
    pointwise({STANDARD, FLOATS | COMPLEX | F64}).inPlace(FLOATS | COMPLEX | F64).aiCpu(~FLOATS),
    unary<at::log_out>);
ACLNN_TWINS(Log10,
            pointwise({STANDARD, FLOATS | COMPLEX})
                .inPlace(FLOATS | COMPLEX | F64)
                .check(givesFloatForIntegers)
                .aiCpu(~FLOATS),
            unary<at::log10_out>);
ACLNN_TWINS(Log1p, pointwise({REALS | BOOL, FLOATS | F64}).inPlace(FLOATS | F64),
            unary<at::log1p_out>);
ACLNN_TWINS(
    Log2,
    pointwise({STANDARD, FLOATS | COMPLEX | F64}).inPlace(FLOATS | COMPLEX | F64).aiCpu(~FLOATS),
    unary<at::log2_out>);
ACLNN_TWINS(Neg, pointwise({FLOATS | INDEX | COMPLEX | F64 | I8}).aiCpu(F64 | COMPLEX),
            unary<at::neg_out>);
ACLNN_TWINS(Reciprocal,
            pointwise({STANDARD, FLOATS | COMPLEX | F64})
                .inPlace(FLOATS | COMPLEX | F64)
                .check(agree::endsInFormat)
                .aiCpu(F64 | COMPLEX),
            unary<at::reciprocal_out>);
ACLNN_TWINS(Round, pointwise({FLOATS | INDEX | F64}).check(agree::allInDtype).aiCpu(F64 | I64),
            unary<at::round_out>);
ACLNN_TWINS(Rsqrt,
            pointwise({STANDARD, FLOATS | COMPLEX | F64})
                .inPlace(FLOATS | COMPLEX | F64)
                .aiCpu(F64 | COMPLEX),
            unary<at::rsqrt_out>);
ACLNN_TWINS(Sigmoid,
            pointwise({REALS, FLOATS | F64}).inPlace(FLOATS | COMPLEX | F64).aiCpu(F64 | COMPLEX),
            unary<at::sigmoid_out>);
ACLNN(Sign,
      pointwise({FLOATS | INDEX | COMPLEX | F64 | BOOL})
          .check(agree::allInDtype)
          .aiCpu(F64 | COMPLEX | I64),
      unary<at::sgn_out>);
// On an A2 this is a comparison, which misses the sign of -0 and of a NaN.
ACLNN(Signbit, pointwise({REALS | WIDE_UINTS | BOOL, BOOL}).aiCpu(F64 | I16 | WIDE_UINTS),
      [](In x, Out) { return (x.is_signed() ? x : x.to(at::kDouble)) < 0; });
ACLNN_TWINS(Sin, pointwise({STANDARD, FLOATS | COMPLEX | F64}).inPlace(FLOATS).aiCpu(F64 | COMPLEX),
            unary<at::sin_out>);
// Made of several steps, each of which rounds to the input's dtype.
ACLNN_TWINS(Sinc, pointwise({REALS | BOOL, FLOATS | F64}).inPlace(FLOATS | F64), [](In x, Out) {
  const Tensor angle = x * std::numbers::pi;
  return (angle.sin() / angle).masked_fill(x == 0, 1);
});
ACLNN_TWINS(Sinh,
            pointwise({STANDARD, FLOATS | COMPLEX | F64})
                .inPlace(FLOATS | COMPLEX | F64)
                .aiCpu(F64 | COMPLEX),
            unary<at::sinh_out>);
ACLNN_TWINS(Sqrt,
            pointwise({STANDARD, FLOATS | COMPLEX | F64})
                .inPlace(FLOATS | COMPLEX | F64)
                .aiCpu(F64 | COMPLEX | I64),
            unary<at::sqrt_out>);
ACLNN_TWINS(Tan,
            pointwise({STANDARD, FLOATS | COMPLEX | F64})
                .inPlace(FLOATS | COMPLEX | F64)
                .aiCpu(F64 | COMPLEX),
            unary<at::tan_out>);
ACLNN_TWINS(Tanh,
            pointwise({FLOATS | INTS | BOOL, FLOATS}).inPlace(FLOATS).check(agree::endsInFormat),
            unary<at::tanh_out>);
ACLNN_TWINS(Trunc, pointwise({FLOATS}).check(agree::allInDtype), unary<at::trunc_out>);
ACLNN(IsNegInf, pointwise({FLOATS, BOOL}), unary<at::isneginf_out>);
ACLNN(IsPosInf, pointwise({FLOATS, BOOL}), unary<at::isposinf_out>);
ACLNN(BitwiseNot, pointwise({INTS | BOOL}).check(agree::allInDtype).aiCpu(BYTES | INDEX),
      unary<at::bitwise_not_out>);
ACLNN_TWINS(LogicalNot, pointwise({REALS | BOOL}), unary<at::logical_not_out>);
ACLNN(IsFinite, pointwise({REALS | BOOL, BOOL}), [](In x, Out) { return at::isfinite(x); });
ACLNN(IsInf, pointwise({REALS | BOOL, BOOL}).generated(), [](In x, Out) { return at::isinf(x); });
ACLNN(Real, pointwise({COMPLEX | F32 | F16 | C32, F32 | F16 | F64}),
      [](In x, Out) { return x.is_complex() ? at::real(x) : x; });
ACLNN(AngleV2, pointwise({FLOATS | INTS | BOOL | C64, FLOATS}).since(kCann90).generated(),
      [](In x, Out) { return x.angle(); });
ACLNN_TWINS(RoundDecimals,
            elementwise({FLOATS | INDEX | F64}).check(agree::allInDtype).aiCpu(F64 | I64),
            [](In x, int64_t decimals, Out) {
              return x.is_floating_point() ? x.round(decimals)
                                           : x.to(at::kDouble).round(decimals).to(x.dtype());
            });
ACLNN_TWINS(NanToNum, pointwise({FLOATS | INTS | BOOL}).check(agree::allInDtype),
            [](In x, float nan, float positive, float negative, Out) {
              return x.nan_to_num(nan, positive, negative);
            });
ACLNN(Logit, alike(FLOATS).generated(),
      [](In x, double eps, Out) { return x.logit(clamping(eps)); });
ACLNN(LogitGrad, alike(FLOATS).generated(),
      [](In x, In grad, double eps, Out) { return at::logit_backward(grad, x, clamping(eps)); });

}  // namespace emulator
