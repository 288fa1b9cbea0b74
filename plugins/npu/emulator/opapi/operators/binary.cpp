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

#include <cfloat>

#include "opapi/operators/common.h"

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

// Phase one makes a tensor of a number, often in a dtype that torch would not choose.
Tensor numberIn(Dtype dtype, Scalar number) { return wrap(number).to(dtype); }

// The number as a kernel on `x` gets it, where phase one rounds it to a 16-bit float.
at::Scalar roundedFor(In x, Scalar number) {
  const bool rounds = c10::isReducedFloatingType(x.scalar_type()) && !number.isComplex();
  return rounds ? numberIn(x.scalar_type(), number).item() : number;
}

// Phase one picks its shortcuts by looking at a number in float32.
at::Scalar snappedTo(float shortcut, Scalar number) {
  return number.isFloatingPoint() && float(number.toDouble()) == shortcut ? shortcut : number;
}

// The number promotes as a tensor of its own dtype would, which is float64 or int64.
template <Binary function>
void withStrongScalar(In a, Scalar b, Out out) {
  const Dtype dtype = c10::promoteTypes(a.scalar_type(), b.type());
  function(out, a.to(dtype), numberIn(dtype, b));
}

bool numberIsDouble(const Call& call) { return call.arguments[1].numbers[0].dtype == kDouble; }

template <Binary function>
void lessThanNumber(In a, Scalar b, Out out) {
  (b.isFloatingPoint() ? withScalar<function> : withStrongScalar<function>)(a, b, out);
}

// A number is rounded to the tensor's dtype only if that moves it by at most float32's epsilon.
template <Binary function>
void greaterThanNumber(In a, Scalar b, Out out) {
  const bool near = a.is_floating_point() && std::abs(numberIn(a.scalar_type(), b).item<double>() -
                                                      b.toDouble()) <= FLT_EPSILON;
  (near ? withScalar<function> : withStrongScalar<function>)(a, b, out);
}

void addScaled(In a, In b, Scalar alpha, Out out) {
  const bool as_float = out.scalar_type() == at::kInt && alpha.isIntegral(false);
  at::add_out(out, a, b, as_float ? int64_t(alpha.toFloat()) : snappedTo(1, alpha));
}

void subtractScaled(In a, In b, Scalar alpha, Out out) {
  at::sub_out(out, a, b, snappedTo(1, alpha));
}

void multiplyByNumber(In a, Scalar b, Out out) {
  // Where torch refuses a real product in an output of integers, CANN drops the fraction.
  if (b.isFloatingPoint() && c10::isIntegralType(out.scalar_type(), false)) {
    return void(out.copy_(a.to(at::kDouble) * b));
  }
  at::mul_out(out, a, wrap(a.scalar_type() == at::kHalf ? roundedFor(a, b) : b));
}

void divideByNumber(In a, Scalar b, Out out) {
  const bool kept = a.scalar_type() == at::kBFloat16 && b.isFloatingPoint();
  at::div_out(out, a, wrap(kept ? b : roundedFor(a, b)));
}

constexpr int32_t kTruncates = 1, kFloors = 2;

void knownRounding(const Call& call) {
  const int64_t mode = call.arguments[2].word.integer;
  require(0 <= mode && mode <= kFloors, kRefused, "there is no rounding mode ", mode);
  require(mode == 0 || !(only(call.tensors[0].dtype) & COMPLEX), kRefused,
          "a complex quotient cannot be rounded");
}

// Unless it floors, it divides integers and float64 in float32. From 9.1 it spares int32.
void divide(In a, In b, int32_t mode, Out out) {
  if (mode == kFloors) return void(at::div_out(out, a, b, "floor"));
  const Dtype dtype = at::result_type(a, b);
  const bool spared =
      c10::isReducedFloatingType(dtype) || c10::isComplexType(dtype) ||
      (settings.cann >= kCann91 && a.scalar_type() == at::kInt && b.scalar_type() == at::kInt);
  const Dtype working = spared ? dtype : at::kFloat;
  out.copy_(at::div(a.to(working), b.to(working),
                    mode == kTruncates ? std::optional<Text>("trunc") : std::nullopt));
}

void divideRoundingByNumber(In a, Scalar b, int32_t mode, Out out) {
  if (mode == kFloors) return withStrongScalar<at::floor_divide_out>(a, b, out);
  divide(a, wrap(b), mode, out);
}

Tensor raiseToNumber(In a, Scalar b, Out) {
  return a.pow(snappedTo(2, settings.cann >= kCann91 ? snappedTo(1, b) : b));
}

void shiftedHasResultShape(const Call& call) {
  require(settings.cann >= kCann90 || call.tensors[0].shape == call.tensors[2].shape, kRefused,
          "this release does not broadcast the input");
}

void notBothBool(const Call& call) {
  require(call.tensors[0].dtype != kBool || call.tensors[1].dtype != kBool, kRefused,
          "both operands are bool");
}

// What the AI cores lack.
constexpr Dtypes kNoCoreSum = I16 | F64 | C128, kNoCoreEquality = I16 | F64 | COMPLEX,
                 kNoCoreOrder = I16 | WIDE_UINTS | F64, kNoCorePower = I16 | I64 | F64 | COMPLEX;

}  // namespace

ACLNN_TWINS(Add, arithmetic({STANDARD}).aiCpu(kNoCoreSum), addScaled);
ACLNN_TWINS(Adds, arithmetic({STANDARD}).inPlace(REALS | BOOL).aiCpu(kNoCoreSum),
            [](In a, Scalar b, Scalar alpha, Out out) { addScaled(a, wrap(b), alpha, out); });
ACLNN_TWINS(Sub, arithmetic({STANDARD}).aiCpu(kNoCoreSum), subtractScaled);
ACLNN_TWINS(Subs, arithmetic({STANDARD}).aiCpu(kNoCoreSum),
            [](In a, Scalar b, Scalar alpha, Out out) { subtractScaled(a, wrap(b), alpha, out); });
ACLNN(Rsub, arithmetic({REALS | COMPLEX}).aiCpu(kNoCoreSum),
      [](In a, In b, Scalar alpha, Out out) { subtractScaled(b, a, alpha, out); });
ACLNN(Rsubs, arithmetic({REALS | COMPLEX}).aiCpu(kNoCoreSum),
      [](In a, Scalar b, Scalar alpha, Out out) { subtractScaled(wrap(b), a, alpha, out); });
ACLNN_TWINS(AddRelu, pointwise({FLOATS | INTS}),
            [](In a, In b, Scalar alpha, Out) { return a.add(b, alpha).relu(); });
ACLNN_TWINS(DivMod,
            arithmetic({STANDARD})
                .inPlace(INTS | COMPLEX | F32 | F16 | F64 | BOOL, INTS | F32 | F16 | F64 | BOOL)
                .check(knownRounding),
            divide);
ACLNN_TWINS(DivMods,
            arithmetic({STANDARD, INTS | COMPLEX | F32 | F16 | F64 | BOOL}).check(knownRounding),
            divideRoundingByNumber);
ACLNN_TWINS(Mul, arithmetic({STANDARD}).aiCpu(kNoCoreSum), binary<at::mul_out>);
ACLNN_TWINS(Muls, arithmetic({STANDARD}).aiCpu(kNoCoreSum), multiplyByNumber);
ACLNN_TWINS(Div, arithmetic({STANDARD}).aiCpu(F64 | COMPLEX), binary<at::div_out>);
ACLNN_TWINS(Divs, arithmetic({STANDARD}).aiCpu(F64 | COMPLEX), divideByNumber);
ACLNN_TWINS(FloorDivide, arithmetic({REALS | BOOL, REALS | BOOL, REALS | COMPLEX}).aiCpu(I16 | F64),
            binary<at::floor_divide_out>);
ACLNN_TWINS(FloorDivides, arithmetic({REALS | BOOL}).once(numberIsDouble),
            withStrongScalar<at::floor_divide_out>);
ACLNN_TWINS(EqTensor, pointwise({STANDARD}).aiCpu(kNoCoreEquality), binary<at::eq_out>);
ACLNN_TWINS(EqScalar, pointwise({STANDARD}).aiCpu(kNoCoreEquality), withScalar<at::eq_out>);
ACLNN_TWINS(
    NeTensor,
    pointwise({STANDARD | U64, STANDARD | U64, STANDARD | WIDE_UINTS}).aiCpu(kNoCoreEquality),
    binary<at::ne_out>);
ACLNN_TWINS(NeScalar, pointwise({STANDARD}).aiCpu(kNoCoreEquality), withScalar<at::ne_out>);
ACLNN_TWINS(LtTensor,
            pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS})
                .aiCpu(kNoCoreOrder),
            binary<at::lt_out>);
ACLNN_TWINS(LtScalar,
            pointwise({REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS}).check(promotesWithNumber),
            lessThanNumber<at::lt_out>);
ACLNN_TWINS(
    LeTensor,
    pointwise({REALS | U16 | BOOL, REALS | U16 | BOOL, STANDARD | WIDE_UINTS}).aiCpu(kNoCoreOrder),
    binary<at::le_out>);
ACLNN_TWINS(LeScalar,
            pointwise({REALS | U16 | BOOL, STANDARD | WIDE_UINTS}).check(promotesWithNumber),
            lessThanNumber<at::le_out>);
ACLNN_TWINS(GtTensor,
            pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS})
                .aiCpu(kNoCoreOrder),
            binary<at::gt_out>);
ACLNN_TWINS(GtScalar,
            pointwise({REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS}).check(promotesWithNumber),
            greaterThanNumber<at::gt_out>);
ACLNN_TWINS(GeTensor,
            pointwise({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS})
                .aiCpu(kNoCoreOrder),
            binary<at::ge_out>);
ACLNN_TWINS(GeScalar,
            pointwise({REALS | WIDE_UINTS | BOOL, STANDARD | WIDE_UINTS}).check(promotesWithNumber),
            greaterThanNumber<at::ge_out>);
ACLNN_TWINS(FmodTensor, pointwise({FLOATS | INDEX | BYTES | F64}).aiCpu(I64 | F64),
            binary<at::fmod_out>);
ACLNN_TWINS(FmodScalar,
            pointwise({FLOATS | INDEX | BYTES | F64}).aiCpu(INTS | F64).once(numberIsDouble),
            withStrongScalar<at::fmod_out>);
ACLNN_TWINS(
    BitwiseAndTensor,
    pointwise({INTS | U16 | BOOL, INTS | U16 | BOOL, INTS | WIDE_UINTS | BOOL}).aiCpu(BYTES),
    binary<at::bitwise_and_out>);
ACLNN_TWINS(BitwiseAndScalar, pointwise({INTS | U16 | BOOL, REALS | U16 | BOOL}),
            withScalar<at::bitwise_and_out>);
ACLNN_TWINS(BitwiseOrTensor, pointwise({INTS | WIDE_UINTS | BOOL}).aiCpu(BYTES),
            binary<at::bitwise_or_out>);
ACLNN_TWINS(BitwiseOrScalar, pointwise({INTS | U16 | BOOL, REALS | U16 | BOOL}),
            withScalar<at::bitwise_or_out>);
ACLNN_TWINS(BitwiseXorTensor, pointwise({INTS | BOOL, INTS | BOOL, REALS | BOOL}).aiCpu(BYTES),
            binary<at::bitwise_xor_out>);
ACLNN_TWINS(BitwiseXorScalar, pointwise({INTS | BOOL, REALS | BOOL}),
            withScalar<at::bitwise_xor_out>);
ACLNN_TWINS(Atan2, pointwise({REALS | BOOL, REALS | BOOL, FLOATS | F64}), binary<at::atan2_out>);
ACLNN(Maximum, arithmetic({REALS | BOOL}).aiCpu(U8 | I16 | F64), binary<at::maximum_out>);
ACLNN(Minimum, arithmetic({REALS | BOOL}).aiCpu(U8 | I16 | F64), binary<at::minimum_out>);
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
                .inPlace(REALS | COMPLEX, REALS | COMPLEX)
                .check(notBothBool)
                .aiCpu(kNoCorePower),
            binary<at::pow_out>);
ACLNN_TWINS(RemainderTensorTensor,
            pointwise({FLOATS | F64 | INDEX, FLOATS | F64 | INDEX, REALS | COMPLEX})
                .inPlace(FLOATS | INDEX | F64, FLOATS | INDEX | F64),
            binary<at::remainder_out>);
ACLNN_TWINS(XLogYTensor, pointwise({FLOATS | INTS | BOOL, FLOATS | INTS | BOOL, FLOATS | F64}),
            binary<at::xlogy_out>);
ACLNN(LeftShift, pointwise({INTS | WIDE_UINTS}).since(kCann90).once(),
      binary<at::bitwise_left_shift_out>);
ACLNN(RightShift, pointwise({INTS | WIDE_UINTS}).check(shiftedHasResultShape).once(),
      binary<at::bitwise_right_shift_out>);
ACLNN_TWINS(ClampMinTensor, pointwise({REALS, REALS | BOOL, REALS}), binary<at::clamp_min_out>);
ACLNN_TWINS(ClampMaxTensor, pointwise({REALS, REALS | BOOL, REALS}), binary<at::clamp_max_out>);
ACLNN(Heaviside, pointwise({FLOATS}), binary<at::heaviside_out>);
ACLNN(Complex, pointwise({F32 | F16 | F64, F32 | F16 | F64, COMPLEX | C32}),
      binary<at::complex_out>);
ACLNN(Polar, pointwise({F32, F32, C64}), binary<at::polar_out>);
ACLNN_TWINS(RemainderTensorScalar, pointwise({FLOATS | INDEX | F64, REALS | COMPLEX}),
            withScalar<at::remainder_out>);
ACLNN_TWINS(XLogYScalarOther, pointwise({FLOATS | INTS | BOOL, FLOATS | F64}),
            withScalar<at::xlogy_out>);
ACLNN(LeftShifts, pointwise({INTS | WIDE_UINTS}).since(kCann90).once(),
      withScalar<at::bitwise_left_shift_out>);
ACLNN(RemainderScalarTensor, pointwise({FLOATS | INDEX | F64}), ofScalar<at::remainder_out>);
ACLNN(XLogYScalarSelf, pointwise({REALS | BOOL, FLOATS | F64}), ofScalar<at::xlogy_out>);
ACLNN(PowScalarTensor,
      pointwise({REALS | COMPLEX, REALS | COMPLEX | WIDE_UINTS}).aiCpu(kNoCorePower),
      ofScalar<at::pow_out>);
ACLNN_TWINS(PowTensorScalar, pointwise({STANDARD, STANDARD | WIDE_UINTS}).inPlace(REALS | COMPLEX),
            raiseToNumber);
ACLNN_TWINS(Addcmul, arithmetic({FLOATS | INDEX | BYTES | F64}).aiCpu(BYTES | I64 | F64),
            [](In x, In a, In b, Scalar value, Out out) {
              at::addcmul_out(out, x, a, b, roundedFor(out, value));
            });
ACLNN_TWINS(Addcdiv, arithmetic({FLOATS | F64 | I64}).aiCpu(I64 | F64),
            [](In x, In a, In b, Scalar value, Out out) {
              at::addcdiv_out(out, x, a, b, roundedFor(out, value));
            });
ACLNN_TWINS(Lerp, pointwise({FLOATS}).check(agree::leadingInDtype<4>),
            [](In a, In b, In weight, Out) { return a.lerp(b, weight); });
ACLNN_TWINS(Lerps, pointwise({FLOATS, FLOATS, FLOATS | F64}).check(agree::leadingInDtype<2>),
            [](In a, In b, Scalar weight, Out) { return a.lerp(b, roundedFor(a, weight)); });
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
ACLNN(Equal,
      moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, BOOL})
          .aiCpu(I16 | I64 | WIDE_UINTS | F64),
      [](In a, In b, Out out) { out.fill_(a.equal(b)); });

}  // namespace emulator
