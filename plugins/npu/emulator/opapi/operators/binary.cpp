// Pointwise functions of several operands.
#include <ATen/ops/add.h>
#include <ATen/ops/addcdiv.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/atan2.h>
#include <ATen/ops/bitwise_and.h>
#include <ATen/ops/bitwise_left_shift.h>
#include <ATen/ops/bitwise_or.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/bitwise_xor.h>
#include <ATen/ops/clamp_max.h>
#include <ATen/ops/clamp_min.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/div.h>
#include <ATen/ops/eq.h>
#include <ATen/ops/floor_divide.h>
#include <ATen/ops/fmod.h>
#include <ATen/ops/gcd.h>
#include <ATen/ops/ge.h>
#include <ATen/ops/gt.h>
#include <ATen/ops/heaviside.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/le.h>
#include <ATen/ops/logaddexp.h>
#include <ATen/ops/logaddexp2.h>
#include <ATen/ops/logical_and.h>
#include <ATen/ops/logical_or.h>
#include <ATen/ops/logical_xor.h>
#include <ATen/ops/lt.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ne.h>
#include <ATen/ops/polar.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/remainder.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/where.h>
#include <ATen/ops/xlogy.h>

#include "opapi/kernel.h"

namespace emulator {
namespace {

constexpr Limits arithmetic(std::initializer_list<Dtypes> sets) {
  return moves(sets).check(promotes);
}

using Binary = Tensor& (*)(Tensor&, In, In);

template <Binary function>
void binary(In a, In b, Out out) {
  function(out, a, b);
}

template <Binary function>
void withScalar(In a, Scalar b, Out out) {
  function(out, a, wrap(b));
}

template <Binary function>
void ofScalar(Scalar a, In b, Out out) {
  function(out, wrap(a), b);
}

void divide(In a, In b, int32_t mode, Out out) {
  require(0 <= mode && mode <= 2, kRefused, "there is no rounding mode ", mode);
  at::div_out(out, a, b, mode ? std::optional<Text>(mode == 1 ? "trunc" : "floor") : std::nullopt);
}

// ATen wants the operands of lerp in one dtype, where CANN promotes them.
Tensor interpolate(In a, In b, In weight) {
  const Dtype dtype = at::result_type(a, b);
  return a.to(dtype).lerp(b.to(dtype), weight.to(dtype));
}

}  // namespace

ACLNN_TWINS(Add, arithmetic({STANDARD}),
            [](In a, In b, Scalar alpha, Out out) { at::add_out(out, a, b, alpha); });
ACLNN_TWINS(Adds, arithmetic({STANDARD}).inPlace(REALS | BOOL),
            [](In a, Scalar b, Scalar alpha, Out out) { at::add_out(out, a, wrap(b), alpha); });
ACLNN_TWINS(Sub, arithmetic({STANDARD}),
            [](In a, In b, Scalar alpha, Out out) { at::sub_out(out, a, b, alpha); });
ACLNN_TWINS(Subs, arithmetic({STANDARD}),
            [](In a, Scalar b, Scalar alpha, Out out) { at::sub_out(out, a, wrap(b), alpha); });
ACLNN(Rsub, arithmetic({REALS | COMPLEX}),
      [](In a, In b, Scalar alpha, Out out) { at::sub_out(out, b, a, alpha); });
ACLNN(Rsubs, arithmetic({REALS | COMPLEX}),
      [](In a, Scalar b, Scalar alpha, Out out) { at::sub_out(out, wrap(b), a, alpha); });
ACLNN_TWINS(AddRelu, pointwise({FLOATS | INTS}),
            [](In a, In b, Scalar alpha, Out) { return a.add(b, alpha).relu(); });
ACLNN_TWINS(DivMod,
            arithmetic({STANDARD})
                .inPlace(INTS | COMPLEX | F32 | F16 | F64 | BOOL, INTS | F32 | F16 | F64 | BOOL),
            divide);
ACLNN_TWINS(DivMods, arithmetic({STANDARD, INTS | COMPLEX | F32 | F16 | F64 | BOOL}),
            [](In a, Scalar b, int32_t mode, Out out) { divide(a, wrap(b), mode, out); });
ACLNN_TWINS(Mul, arithmetic({STANDARD}), binary<at::mul_out>);
ACLNN_TWINS(Muls, arithmetic({STANDARD}), withScalar<at::mul_out>);
ACLNN_TWINS(Div, arithmetic({STANDARD}), binary<at::div_out>);
ACLNN_TWINS(Divs, arithmetic({STANDARD}), withScalar<at::div_out>);
ACLNN_TWINS(FloorDivide, arithmetic({REALS | BOOL, REALS | BOOL, REALS | COMPLEX}),
            binary<at::floor_divide_out>);
ACLNN_TWINS(FloorDivides, arithmetic({REALS | BOOL}), withScalar<at::floor_divide_out>);
ACLNN_TWINS(EqTensor, pointwise({STANDARD}), binary<at::eq_out>);
ACLNN_TWINS(EqScalar, pointwise({STANDARD}), withScalar<at::eq_out>);
ACLNN_TWINS(NeTensor, pointwise({STANDARD | U64, STANDARD | U64, STANDARD | WIDE_UINTS}),
            binary<at::ne_out>);
ACLNN_TWINS(NeScalar, pointwise({STANDARD}), withScalar<at::ne_out>);
ACLNN_TWINS(LtTensor,
            pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL,
                       STANDARD | WIDE_UINTS}),
            binary<at::lt_out>);
ACLNN_TWINS(LtScalar, pointwise({REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS}),
            withScalar<at::lt_out>);
ACLNN_TWINS(LeTensor, pointwise({REALS | U16 | BOOL, REALS | U16 | BOOL, STANDARD | WIDE_UINTS}),
            binary<at::le_out>);
ACLNN_TWINS(LeScalar, pointwise({REALS | U16 | BOOL, STANDARD | WIDE_UINTS}),
            withScalar<at::le_out>);
ACLNN_TWINS(GtTensor,
            pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL,
                       STANDARD | WIDE_UINTS}),
            binary<at::gt_out>);
ACLNN_TWINS(GtScalar, pointwise({REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS}),
            withScalar<at::gt_out>);
ACLNN_TWINS(GeTensor,
            pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL,
                       STANDARD | WIDE_UINTS}),
            binary<at::ge_out>);
ACLNN_TWINS(GeScalar, pointwise({REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS}),
            withScalar<at::ge_out>);
ACLNN_TWINS(FmodTensor, pointwise({FLOATS | INDEX | BYTES | F64}), binary<at::fmod_out>);
ACLNN_TWINS(FmodScalar, pointwise({FLOATS | INDEX | BYTES | F64}), withScalar<at::fmod_out>);
ACLNN_TWINS(BitwiseAndTensor,
            pointwise({INTS | U16 | BOOL, INTS | U16 | BOOL, INTS | WIDE_UINTS | BOOL}),
            binary<at::bitwise_and_out>);
ACLNN_TWINS(BitwiseAndScalar, pointwise({INTS | U16 | BOOL, REALS | U16 | BOOL}),
            withScalar<at::bitwise_and_out>);
ACLNN_TWINS(BitwiseOrTensor, pointwise({INTS | WIDE_UINTS | BOOL}), binary<at::bitwise_or_out>);
ACLNN_TWINS(BitwiseOrScalar, pointwise({INTS | U16 | BOOL, REALS | U16 | BOOL}),
            withScalar<at::bitwise_or_out>);
ACLNN_TWINS(BitwiseXorTensor, pointwise({INTS | BOOL, INTS | BOOL, REALS | BOOL}),
            binary<at::bitwise_xor_out>);
ACLNN_TWINS(BitwiseXorScalar, pointwise({INTS | BOOL, REALS | BOOL}),
            withScalar<at::bitwise_xor_out>);
ACLNN_TWINS(Atan2, pointwise({REALS | BOOL, REALS | BOOL, FLOATS | F64}), binary<at::atan2_out>);
ACLNN(Maximum, arithmetic({REALS | BOOL}), binary<at::maximum_out>);
ACLNN(Minimum, arithmetic({REALS | BOOL}), binary<at::minimum_out>);
ACLNN(Gcd, pointwise({INDEX | I16, INDEX | I16, INDEX | WIDE_UINTS | I16}), binary<at::gcd_out>);
ACLNN(LogAddExp, pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, FLOATS}),
      binary<at::logaddexp_out>);
ACLNN(LogAddExp2, pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, FLOATS}),
      binary<at::logaddexp2_out>);
ACLNN_TWINS(LogicalAnd, pointwise({STANDARD}), binary<at::logical_and_out>);
ACLNN_TWINS(LogicalOr, pointwise({STANDARD}), binary<at::logical_or_out>);
ACLNN(LogicalXor, pointwise({STANDARD}), binary<at::logical_xor_out>);
ACLNN_TWINS(PowTensorTensor,
            pointwise({STANDARD, STANDARD, STANDARD | WIDE_UINTS})
                .inPlace(REALS | COMPLEX, REALS | COMPLEX),
            binary<at::pow_out>);
ACLNN_TWINS(RemainderTensorTensor,
            pointwise({FLOATS | F64 | INDEX, FLOATS | F64 | INDEX, REALS | COMPLEX})
                .inPlace(FLOATS | INDEX | F64, FLOATS | INDEX | F64),
            binary<at::remainder_out>);
ACLNN_TWINS(XLogYTensor, pointwise({REALS | BOOL, REALS | BOOL, FLOATS | F64}),
            binary<at::xlogy_out>);
ACLNN(LeftShift, pointwise({INTS | WIDE_UINTS}).since(kCann90), binary<at::bitwise_left_shift_out>);
ACLNN(RightShift, pointwise({INTS | WIDE_UINTS}), binary<at::bitwise_right_shift_out>);
ACLNN_TWINS(ClampMinTensor, pointwise({REALS, REALS | BOOL, REALS}), binary<at::clamp_min_out>);
ACLNN_TWINS(ClampMaxTensor, pointwise({REALS, REALS | BOOL, REALS}), binary<at::clamp_max_out>);
ACLNN(Heaviside, pointwise({FLOATS}), binary<at::heaviside_out>);
ACLNN(Complex, pointwise({F32 | F16 | F64, F32 | F16 | F64, COMPLEX | C32}),
      binary<at::complex_out>);
ACLNN(Polar, pointwise({F32, F32, C64}), binary<at::polar_out>);
ACLNN_TWINS(RemainderTensorScalar, pointwise({FLOATS | INDEX | F64, REALS | COMPLEX}),
            withScalar<at::remainder_out>);
ACLNN_TWINS(XLogYScalarOther, pointwise({REALS | BOOL, FLOATS | F64}), withScalar<at::xlogy_out>);
ACLNN(LeftShifts, pointwise({INTS | WIDE_UINTS}).since(kCann90),
      withScalar<at::bitwise_left_shift_out>);
ACLNN(RemainderScalarTensor, pointwise({FLOATS | INDEX | F64}), ofScalar<at::remainder_out>);
ACLNN(XLogYScalarSelf, pointwise({REALS | BOOL, FLOATS | F64}), ofScalar<at::xlogy_out>);
ACLNN(PowScalarTensor, pointwise({REALS | COMPLEX, REALS | COMPLEX | WIDE_UINTS}),
      ofScalar<at::pow_out>);
ACLNN_TWINS(PowTensorScalar, pointwise({STANDARD, STANDARD | WIDE_UINTS}).inPlace(REALS | COMPLEX),
            [](In a, Scalar b, Out) { return a.pow(b); });
ACLNN_TWINS(Addcmul, arithmetic({FLOATS | INDEX | BYTES | F64}),
            [](In x, In a, In b, Scalar value, Out out) { at::addcmul_out(out, x, a, b, value); });
ACLNN_TWINS(Addcdiv, arithmetic({FLOATS | F64 | I64}),
            [](In x, In a, In b, Scalar value, Out out) { at::addcdiv_out(out, x, a, b, value); });
ACLNN_TWINS(Lerp, pointwise({FLOATS}),
            [](In a, In b, In weight, Out) { return interpolate(a, b, weight); });
ACLNN_TWINS(Lerps, elementwise({FLOATS, FLOATS, FLOATS | F64}),
            [](In a, In b, Scalar weight, Out) { return interpolate(a, b, wrap(weight)); });
ACLNN(Clamp, pointwise({REALS}),
      [](In x, OptScalar low, OptScalar high, Out) { return x.clamp(low, high); });
ACLNN(ClampTensor, pointwise({REALS, REALS | BOOL, REALS | BOOL, REALS}),
      [](In x, Opt low, Opt high, Out) { return x.clamp(low, high); });
ACLNN(ClampMin, pointwise({REALS}), [](In x, Scalar low, Out) { return x.clamp_min(low); });
ACLNN_TWINS(ClampMax, pointwise({REALS}), [](In x, Scalar high, Out) { return x.clamp_max(high); });
ACLNN(SWhere, pointwise({U8 | BOOL, STANDARD | WIDE_UINTS}),
      [](In condition, In a, In b, Out) { return at::where(condition.to(at::kBool), a, b); });
ACLNN(IsClose, pointwise({REALS | BOOL, REALS | BOOL, BOOL}),
      [](In a, In b, double rtol, double atol, bool equal_nan, Out) {
        return a.isclose(b, rtol, atol, equal_nan);
      });
ACLNN(IsInTensorScalar, pointwise({REALS, BOOL}),
      [](In x, Scalar test, bool unique, bool invert, Out) {
        return at::isin(x, test, unique, invert);
      });
ACLNN(IsInScalarTensor, moves({REALS, BOOL}),
      [](Scalar x, In tests, bool unique, bool invert, Out) {
        return at::isin(x, tests, unique, invert);
      });
ACLNN(Equal, moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, BOOL}),
      [](In a, In b, Out out) { out.fill_(a.equal(b)); });

}  // namespace emulator
