// Pointwise operators of two or three operands.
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
const auto DivMods = aclnn<In, Scalar, Int32, Out>("DivMods", kIntegers | kIeeeFloats);
const auto LeftShift = aclnn<In, In, Out>("LeftShift", kIntegers);
const auto RightShift = aclnn<In, In, Out>("RightShift", kIntegers);
const auto ClampMinTensor = aclnn<In, In, Out>("ClampMinTensor", kNumbers);
const auto ClampMaxTensor = aclnn<In, In, Out>("ClampMaxTensor", kNumbers);
const auto Clamp = aclnn<In, Scalar, Scalar, Out>("Clamp", kNumbers);
const auto Equal = aclnn<In, In, AuxOut>("Equal", kReals | kWideUnsigned);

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

Kernels comparison(const char* tensor_op, const char* number_op, const Operator* by_tensor,
                   const Operator* by_number) {
  return {{tensor_op, "self other", kPointwiseWithNumbers, tensor_or_number, by_tensor, by_number},
          {number_op, "self other", kPointwise, by_number}};
}

Kernels ordering(const char* tensor_op, const char* number_op, const char* name,
                 const char* number_name) {
  return comparison(tensor_op, number_op, aclnn<In, In, AuxOut>(name, kOrdered),
                    aclnn<In, Scalar, AuxOut>(number_name, kOrdered));
}

void sub(Plan& plan, Value self, Value other, Value alpha) {
  if (self.is_number()) return plan.call(Rsubs, {other, self, alpha, plan.out()});
  call_in_schema_order(plan, other.is_number() ? *Subs.op : *Sub.op);
}

void rsub(Plan& plan, Value self, Value other, Value alpha) {
  if (other.is_number()) return plan.call(Rsubs, {self, other, alpha, plan.out()});
  plan.call(Sub, {other, self, alpha, plan.out()});
}

void mul(Plan& plan, Value self, Value other) {
  if (self.is_number()) std::swap(self, other);
  if (other.is_number()) return plan.call(Muls, {self, other, plan.out()});
  plan.call(Mul, {self, other, plan.out()});
}

void div_rounding(Plan& plan, Value self, Value other, std::string_view rounding) {
  if (rounding.empty()) return tensor_or_number(plan, self, other);
  decline_if(other.equals(0) && plan.out().is(kIntegers), "an integer is divided by zero");
  int mode = rounding == "trunc" ? 1 : 2;
  if (other.is_number()) return plan.call(DivMods, {self, other, mode, plan.out()});
  plan.call(DivMod, {self, other, mode, plan.out()});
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

void lerp_by_number(Plan& plan, Value, Value, double) {
  // Reading the weight as a double has declined a complex one, which torch refuses.
  in_schema_order(plan);
}

const Kernels comparisons[] = {
    comparison("aten::eq.Tensor", "aten::eq.Scalar", aclnn<In, In, AuxOut>("EqTensor", kAll),
               EqScalar),
    comparison("aten::ne.Tensor", "aten::ne.Scalar", NeTensor, NeScalar),
    comparison("aten::lt.Tensor", "aten::lt.Scalar", LtTensor,
               aclnn<In, Scalar, AuxOut>("LtScalar", kOrdered)),
    ordering("aten::le.Tensor", "aten::le.Scalar", "LeTensor", "LeScalar"),
    ordering("aten::gt.Tensor", "aten::gt.Scalar", "GtTensor", "GtScalar"),
    ordering("aten::ge.Tensor", "aten::ge.Scalar", "GeTensor", "GeScalar"),
};

const Kernels kernels{
    {"aten::add.Tensor", "self other alpha", kPointwiseWithNumbers, tensor_or_number, Add, Adds},
    {"aten::sub.Tensor", "self other alpha", kPointwiseWithNumbers, sub},
    {"aten::rsub.Tensor", "self other alpha", kPointwiseWithNumbers, rsub},
    {"aten::mul.Tensor", "self other", kPointwiseWithNumbers, mul},
    {"aten::div.Tensor", "self other", kPointwiseWithNumbers, tensor_or_number, Div, Divs},
    {"aten::div.Tensor_mode", "self other rounding_mode", kPointwiseWithNumbers, div_rounding, Div,
     Divs},
    binary("aten::floor_divide", "FloorDivide", "FloorDivides", kNumbers),
    binary("aten::fmod.Tensor", "FmodTensor", "FmodScalar", kNumbers & ~kI16),
    binary("aten::remainder.Tensor", "RemainderTensorTensor", "RemainderTensorScalar",
           kFloats | kIndices),
    binary("aten::gcd", "Gcd", kI16 | kIndices),
    binary("aten::maximum", "Maximum", kReals),
    binary("aten::minimum", "Minimum", kReals),
    binary("aten::atan2", "Atan2", kFloats),
    binary("aten::logaddexp", "LogAddExp", kCoreFloats),
    binary("aten::logaddexp2", "LogAddExp2", kCoreFloats),
    binary("aten::xlogy.Tensor", "XLogYTensor", "XLogYScalarOther", kFloats),
    {"aten::pow.Tensor_Tensor", "self exponent", kPointwiseWithNumbers,
     aclnn<In, In, Out>("PowTensorTensor", kAll)},
    {"aten::pow.Tensor_Scalar", "self exponent", kPointwise, PowTensorScalar},
    {"aten::pow.Scalar", "self exponent", kPointwise,
     aclnn<Scalar, In, Out>("PowScalarTensor", kNumbers | kComplex)},
    {"aten::complex", "real imag", kPointwise, aclnn<In, In, AuxOut>("Complex", kF32 | kF64)},
    {"aten::polar", "abs angle", kPointwise, aclnn<In, In, AuxOut>("Polar", kF32)},

    binary("aten::bitwise_and.Tensor", "BitwiseAndTensor", "BitwiseAndScalar", kBits),
    binary("aten::bitwise_or.Tensor", "BitwiseOrTensor", "BitwiseOrScalar", kBits),
    binary("aten::bitwise_xor.Tensor", "BitwiseXorTensor", "BitwiseXorScalar", kBits),
    binary("aten::bitwise_left_shift.Tensor", LeftShift),
    binary("aten::bitwise_right_shift.Tensor", RightShift),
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
    {"aten::lerp.Scalar", "self end weight", kPointwiseWithNumbers, lerp_by_number,
     aclnn<In, In, Scalar, Out>("Lerps", kCoreFloats)},
    {"aten::lerp.Tensor", "self end weight", kPointwiseWithNumbers,
     aclnn<In, In, In, Out>("Lerp", kCoreFloats)},
    {"aten::addcmul", "self tensor1 tensor2 value", kPointwiseWithNumbers,
     aclnn<In, In, In, Scalar, Out>("Addcmul", kNumbers & ~kI16)},
    {"aten::addcdiv", "self tensor1 tensor2 value", kPointwiseWithNumbers,
     aclnn<In, In, In, Scalar, Out>("Addcdiv", kFloats)},
};

}  // namespace
}  // namespace npu
