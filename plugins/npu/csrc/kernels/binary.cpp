// Pointwise operators of two or three operands.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kBits = kIntegers | kBool;

const auto Sub = aclnn<In, In, Scalar, Out>("Sub", kAll);
const auto Subs = aclnn<In, Scalar, Scalar, Out>("Subs", kAll);
const auto Rsubs = aclnn<In, Scalar, Scalar, Out>("Rsubs", kNumbers | kComplex);
const auto Div = aclnn<In, In, Out>("Div", kAll);
const auto Divs = aclnn<In, Scalar, Out>("Divs", kAll);
const auto DivMod = aclnn<In, In, Int32, Out>("DivMod", kNumbers);
// Without the 16-bit floats, to which it would round the number.
const auto DivMods = aclnn<In, Scalar, Int32, Out>("DivMods", kIntegers | kF32 | kF64);
const auto FloorDivide = aclnn<In, In, Out>("FloorDivide", kNumbers);
const auto FloorDivides = aclnn<In, Scalar, Out>("FloorDivides", kNumbers);
const auto FmodTensor = aclnn<In, In, Out>("FmodTensor", kNumbers & ~kI16);
const auto FmodScalar = aclnn<In, Scalar, Out>("FmodScalar", kNumbers & ~kI16);
const auto PowTensorTensor = aclnn<In, In, Out>("PowTensorTensor", kAll);
const auto LeftShift = aclnn<In, In, Out>("LeftShift", kIntegers);
const auto RightShift = aclnn<In, In, Out>("RightShift", kIntegers);
const auto ClampMinTensor = aclnn<In, In, Out>("ClampMinTensor", kNumbers);
const auto ClampMaxTensor = aclnn<In, In, Out>("ClampMaxTensor", kNumbers);
const auto Clamp = aclnn<In, Scalar, Scalar, Out>("Clamp", kNumbers);
const auto Equal = aclnn<In, In, AuxOut>("Equal", kReals | kWideUnsigned);

// The nearest number that a float of this dtype holds, by way of float32 as in torch.
double rounded(double number, dh_dtype dtype) {
  double single = float(number);
  if (dtype == DH_FLOAT32 || !std::isfinite(single) || single == 0) return single;
  bool half = dtype == DH_FLOAT16;
  int last_place =
      half ? std::max(std::ilogb(single), -14) - 10 : std::max(std::ilogb(single), -126) - 7;
  float result = std::ldexp(std::nearbyint(std::ldexp(single, -last_place)), last_place);
  return half && std::abs(result) > 65504 ? std::copysign(INFINITY, result) : result;
}

// CANN tells whether a number is 1 or 2 by looking at it in float32, whatever the tensors' dtype.
bool is_mistaken_for(double shortcut, Value number, const Tensor& out) {
  return out.is(kF64 | kComplex) && number.raw().kind == DH_REAL && number.real() != shortcut &&
         float(number.real()) == shortcut;
}

// `inputs` are the operator's arguments, less its output. Numbers become tensors where it wants
// those.
void call_in_float32(Plan& plan, const Operator* op, std::span<const Value> inputs) {
  Tensor out = plan.staged(DH_FLOAT32, plan.out()), wide[kMaxParameters];
  Arg arguments[kMaxParameters];
  for (size_t index = 0; index < inputs.size(); ++index) {
    arguments[index] = inputs[index];
    if (!inputs[index].is_tensor()) continue;
    arguments[index] = wide[index] = plan.as(DH_FLOAT32, inputs[index].tensor());
  }
  arguments[inputs.size()] = out;
  plan.call(*op, {arguments, inputs.size() + 1});
  plan.copy(plan.out(), out);
}

// Uploading a number costs more than a launch, so most operators have a form that takes one.
void tensor_or_number(Plan& plan, Value self, Value other) {
  bool by_number = other.is_number() && !self.is_number();
  call_in_schema_order(plan, by_number ? *plan.kernel.alternative : *plan.kernel.aclnn);
}

Kernel binary(const char* op, const char* name, Dtypes dtypes) {
  return {op, "self other", kPointwiseWithNumbers, aclnn<In, In, Out>(name, dtypes)};
}

Kernel binary(const char* op, const char* name, const char* number_name, Dtypes dtypes) {
  return {op,
          "self other",
          kPointwiseWithNumbers,
          tensor_or_number,
          aclnn<In, In, Out>(name, dtypes),
          aclnn<In, Scalar, Out>(number_name, dtypes)};
}

Kernel binary(const char* op, const Operator* aclnn) {
  return {op, "self other", kPointwiseWithNumbers, aclnn};
}

// torch converts the number to the tensor's dtype. CANN may compare in float64 or int64 instead.
void order(Plan& plan, Value self, Value other) {
  if (self.is_number() || !other.is_number()) return in_schema_order(plan);
  Tensor tensor = self.tensor();
  Arg number = other;
  if (tensor.is(kCoreFloats) && other.raw().kind == DH_REAL) {
    number = rounded(other.real(), tensor.dtype);
  } else if (tensor.is(kIntegers & ~kI64)) {
    int64_t whole = other.integer();
    number = tensor.is(kU8)    ? uint8_t(whole)
             : tensor.is(kI8)  ? int8_t(whole)
             : tensor.is(kI16) ? int16_t(whole)
                               : int32_t(whole);
  }
  plan.call_listed(plan.kernel.alternative, {tensor, number, plan.out()});
}

Kernels equality(const char* tensor_op, const char* number_op, const Operator* by_tensor,
                 const Operator* by_number) {
  return {{tensor_op, "self other", kPointwiseWithNumbers, tensor_or_number, by_tensor, by_number},
          {number_op, "self other", kPointwise, by_number}};
}

Kernels ordering(const char* tensor_op, const char* number_op, const Operator* by_tensor,
                 const char* number_name) {
  // uint16 promotes with no number.
  const Operator* by_number = aclnn<In, Scalar, AuxOut>(number_name, kReals);
  return {{tensor_op, "self other", kPointwiseWithNumbers, order, by_tensor, by_number},
          {number_op, "self other", kPointwise, order, by_number, by_number}};
}

// For an alpha that does not survive float32, in which CANN reads it.
void multiply_first(Plan& plan, const Operator* op, Value self, Value other, Value alpha) {
  Tensor out = plan.out(), term = plan.full(out.dtype, out.sizes, alpha);
  plan.call(Mul, {term, other, term});
  plan.call_listed(op, {self, term, 1, out});
}

void add(Plan& plan, Value self, Value other, Value alpha) {
  Tensor out = plan.out();
  if (is_mistaken_for(1, alpha, out) || (out.is(kI32) && float(alpha.real()) != alpha.real())) {
    return multiply_first(plan, Add, self, other, alpha);
  }
  tensor_or_number(plan, self, other);
}

void sub(Plan& plan, Value self, Value other, Value alpha) {
  Tensor out = plan.out();
  if (is_mistaken_for(1, alpha, out)) return multiply_first(plan, Sub, self, other, alpha);
  if (self.is_number()) return plan.call(Rsubs, {other, self, alpha, out});
  plan.call_listed(other.is_number() ? Subs.op : Sub.op, {self, other, alpha, out});
}

void rsub(Plan& plan, Value self, Value other, Value alpha) { sub(plan, other, self, alpha); }

void mul(Plan& plan, Value self, Value other) {
  if (self.is_number()) std::swap(self, other);
  if (other.is_number()) return plan.scale(plan.out(), self.tensor(), other);
  plan.call(Mul, {self, other, plan.out()});
}

void divide(Plan& plan, Value self, Value other) {
  if (other.is_number() && !self.is_number())
    return plan.scale(plan.out(), self.tensor(), other, Divs);
  plan.call(Div, {self, other, plan.out()});
}

// For a real number, the forms that take one compute in float64 on the AI CPU, where 0.7f is less
// than 0.7.
void floor_divide(Plan& plan, Value self, Value other) {
  if (!other.is_number() || !plan.out().is(kCoreFloats)) return tensor_or_number(plan, self, other);
  call_in_float32(plan, FloorDivide, std::array{self, other});
}

void truncated_remainder(Plan& plan, Value self, Value other) {
  plan.out().is(kCoreFloats) ? in_schema_order(plan) : tensor_or_number(plan, self, other);
}

void div_rounding(Plan& plan, Value self, Value other, std::string_view rounding) {
  if (rounding.empty()) return divide(plan, self, other);
  Tensor out = plan.out();
  decline_if(other.equals(0) && out.is(kIntegers), "an integer is divided by zero");
  bool truncates = rounding == "trunc";
  if (!truncates && other.is_number() && out.is(kCoreFloats))
    return floor_divide(plan, self, other);
  decline_if(truncates && out.is(kF64), "CANN would divide in float32");
  if (truncates && out.is(kIndices)) {
    // CANN would divide these in float32 too. Without its remainder the dividend divides evenly.
    Tensor even = plan.scratch_like(out);
    plan.call(FmodTensor, {self, other, even});
    plan.call(Sub, {self, even, 1, even});
    return plan.call(FloorDivide, {even, other, out});
  }
  int mode = truncates ? 1 : 2;
  if (other.is_number()) return plan.call(DivMods, {self, other, mode, out});
  plan.call(DivMod, {self, other, mode, out});
}

void power(Plan& plan, Value self, Value exponent) {
  Tensor out = plan.out();
  if (is_mistaken_for(1, exponent, out) || is_mistaken_for(2, exponent, out)) {
    return plan.call(PowTensorTensor, {self, exponent, out});
  }
  in_schema_order(plan);
}

// CANN 8.5 does not broadcast the input.
void shift_right(Plan& plan, Value self, Value other) {
  if (cann_release() >= Release{9, 0}) return in_schema_order(plan);
  Tensor out = plan.out();
  Tensor input = self.is_number() ? plan.full(out.dtype, {}, self) : self.tensor();
  plan.call(RightShift, {input.expanded(out.sizes), other, out});
}

void clamp_between_tensors(Plan& plan, Value self, Value min, Value max) {
  if (max.is_none()) return plan.call(ClampMinTensor, {self, min, plan.out()});
  if (min.is_none()) return plan.call(ClampMaxTensor, {self, max, plan.out()});
  in_schema_order(plan);
}

void equal(Plan& plan, const Tensor& self, const Tensor& other) {
  decline_if(self.dtype != other.dtype, "the dtypes differ");
  Tensor flag = plan.scratch(DH_BOOL, {1});
  if (self.sizes != other.sizes || self.numel() == 0) {
    plan.fill(flag, self.sizes == other.sizes);
  } else {
    plan.call(Equal, {self, other, flag});
  }
  plan.return_flag(flag);
}

// The last argument weighs a term of a sum. CANN rounds it to the tensors' dtype, in which 0.999
// may be 1, and torch keeps it in float32.
void weighted(Plan& plan) {
  Tensor out = plan.out();
  // Reading it as a double declines a complex one, which torch refuses.
  double weight = plan.argument(plan.argument_count() - 1).real();
  if (!out.is(kF16 | kBf16) || rounded(weight, out.dtype) == weight) return in_schema_order(plan);
  std::vector<Value> inputs;
  for (int index = 0; index < plan.argument_count(); ++index)
    inputs.push_back(plan.argument(index));
  call_in_float32(plan, plan.kernel.aclnn, inputs);
}

const Kernels comparisons[] = {
    equality("aten::eq.Tensor", "aten::eq.Scalar", aclnn<In, In, AuxOut>("EqTensor", kAll),
             EqScalar),
    equality("aten::ne.Tensor", "aten::ne.Scalar", NeTensor, NeScalar),
    ordering("aten::lt.Tensor", "aten::lt.Scalar", LtTensor, "LtScalar"),
    ordering("aten::le.Tensor", "aten::le.Scalar", aclnn<In, In, AuxOut>("LeTensor", kOrdered),
             "LeScalar"),
    ordering("aten::gt.Tensor", "aten::gt.Scalar", aclnn<In, In, AuxOut>("GtTensor", kOrdered),
             "GtScalar"),
    ordering("aten::ge.Tensor", "aten::ge.Scalar", aclnn<In, In, AuxOut>("GeTensor", kOrdered),
             "GeScalar"),
};

const Kernels kernels{
    {"aten::add.Tensor", "self other alpha", kPointwiseWithNumbers, add, Add, Adds},
    {"aten::sub.Tensor", "self other alpha", kPointwiseWithNumbers, sub},
    {"aten::rsub.Tensor", "self other alpha", kPointwiseWithNumbers, rsub},
    {"aten::mul.Tensor", "self other", kPointwiseWithNumbers, mul},
    {"aten::div.Tensor", "self other", kPointwiseWithNumbers, divide, Div},
    {"aten::div.Tensor_mode", "self other rounding_mode", kPointwiseWithNumbers, div_rounding, Div},
    {"aten::floor_divide", "self other", kPointwiseWithNumbers, floor_divide, FloorDivide,
     FloorDivides},
    {"aten::fmod.Tensor", "self other", kPointwiseWithNumbers, truncated_remainder, FmodTensor,
     FmodScalar},
    binary("aten::remainder.Tensor", "RemainderTensorTensor", "RemainderTensorScalar",
           kFloats | kIndices),
    binary("aten::gcd", "Gcd", kI16 | kIndices),
    binary("aten::maximum", "Maximum", kReals),
    binary("aten::minimum", "Minimum", kReals),
    binary("aten::atan2", "Atan2", kFloats),
    binary("aten::logaddexp", "LogAddExp", kCoreFloats),
    binary("aten::logaddexp2", "LogAddExp2", kCoreFloats),
    binary("aten::xlogy.Tensor", "XLogYTensor", "XLogYScalarOther", kCoreFloats),
    {"aten::pow.Tensor_Tensor", "self exponent", kPointwiseWithNumbers, PowTensorTensor},
    {"aten::pow.Tensor_Scalar", "self exponent", kPointwise, power, PowTensorScalar},
    {"aten::pow.Scalar", "self exponent", kPointwise,
     aclnn<Scalar, In, Out>("PowScalarTensor", kNumbers | kComplex)},
    {"aten::complex", "real imag", kPointwise, aclnn<In, In, AuxOut>("Complex", kF32 | kF64)},
    {"aten::polar", "abs angle", kPointwise, aclnn<In, In, AuxOut>("Polar", kF32)},

    binary("aten::bitwise_and.Tensor", "BitwiseAndTensor", "BitwiseAndScalar", kBits),
    binary("aten::bitwise_or.Tensor", "BitwiseOrTensor", "BitwiseOrScalar", kBits),
    binary("aten::bitwise_xor.Tensor", "BitwiseXorTensor", "BitwiseXorScalar", kBits),
    binary("aten::bitwise_left_shift.Tensor", LeftShift),
    {"aten::bitwise_right_shift.Tensor", "self other", kPointwiseWithNumbers, shift_right,
     RightShift},
    binary("aten::logical_and", aclnn<In, In, AuxOut>("LogicalAnd", kAll)),
    binary("aten::logical_or", LogicalOr),
    binary("aten::logical_xor", aclnn<In, In, AuxOut>("LogicalXor", kAll)),
    {"aten::equal", "self other", kOwnOutputs, equal},

    {"aten::where.self", "condition self other", kPointwiseWithNumbers, SWhere},
    {"aten::clamp", "self min max", kPointwise, Clamp},
    {"aten::hardtanh", "self min_val max_val", kPointwise,
     aclnn<In, Scalar, Scalar, Out>("Hardtanh", kNumbers)},
    {"aten::clamp_min", "self min", kPointwise, ClampMin},
    {"aten::clamp_max", "self max", kPointwise, aclnn<In, Scalar, Out>("ClampMax", kNumbers)},
    {"aten::clamp.Tensor", "self min max", kPointwiseWithNumbers, clamp_between_tensors,
     aclnn<In, In, In, Out>("ClampTensor", kNumbers)},
    {"aten::clamp_min.Tensor", "self min", kPointwiseWithNumbers, ClampMinTensor},
    {"aten::clamp_max.Tensor", "self max", kPointwiseWithNumbers, ClampMaxTensor},
    {"aten::lerp.Scalar", "self end weight", kPointwiseWithNumbers, weighted,
     aclnn<In, In, Scalar, Out>("Lerps", kCoreFloats)},
    {"aten::lerp.Tensor", "self end weight", kPointwiseWithNumbers,
     aclnn<In, In, In, Out>("Lerp", kCoreFloats)},
    {"aten::addcmul", "self tensor1 tensor2 value", kPointwiseWithNumbers, weighted,
     aclnn<In, In, In, Scalar, Out>("Addcmul", kNumbers & ~kI16)},
    {"aten::addcdiv", "self tensor1 tensor2 value", kPointwiseWithNumbers, weighted,
     aclnn<In, In, In, Scalar, Out>("Addcdiv", kFloats)},
};

}  // namespace
}  // namespace npu
