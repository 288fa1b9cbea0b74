// Reductions, scans and order statistics.
#include <algorithm>
#include <cmath>

#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kSortable = kCoreFloats | kIntegers;
constexpr Dtypes kWithIndices = kCoreFloats | kI64 | kBool;

const auto Any = aclnn<In, Axes, Flag, AuxOut>("Any", kReals);
const auto MinDim = aclnn<In, Int, Flag, Out, AuxOut>("MinDim", kWithIndices);
const auto LinalgVectorNorm =
    aclnn<In, Scalar, Axes, Flag, OutDtype, Out>("LinalgVectorNorm", kCoreFloats);
const auto VarCorrection = aclnn<In, Axes, Int, Flag, Out>("VarCorrection", kCoreFloats);
const auto VarMean = aclnn<In, Axes, Int, Flag, Out, Out>("VarMean", kCoreFloats);
const auto Std = aclnn<In, Axes, Int, Flag, Out>("Std", kCoreFloats);
const auto StdMean = aclnn<In, Axes, Int, Flag, Out, Out>("StdMeanCorrection", kCoreFloats);

// aclnnAny answers only in bool, where torch keeps uint8.
void reduce_truth(Plan& plan, const Tensor& self, Arg dims, bool keepdim) {
  Tensor result = plan.staged(DH_BOOL, plan.out());
  plan.call_listed(plan.kernel.aclnn, {self, dims, keepdim, result});
  plan.copy(plan.out(), result);
}

void truth_of_all(Plan& plan, const Tensor& self) { reduce_truth(plan, self, {}, false); }

void truth_along(Plan& plan, const Tensor& self, Value dims, bool keepdim) {
  bool reduces_nothing = dims.raw().kind == DH_LIST && dims.size() == 0;
  if (!reduces_nothing) return reduce_truth(plan, self, dims, keepdim);
  plan.call(NeScalar, {self, 0, plan.out()});
}

void arg_extreme(Plan& plan, const Tensor& self, Value dim) {
  if (!dim.is_none()) return in_schema_order(plan);
  Tensor flat = plan.contiguous(self).reshaped({self.numel()});
  plan.call_listed(plan.kernel.aclnn, {flat, 0, false, plan.out().reshaped({})});
}

void min_along(Plan& plan, const Tensor& self, Value dim, Value keepdim) {
  Tensor indices = plan.staged_indices(plan.out(1), self.numel() / plan.out().numel());
  plan.call(MinDim, {self, dim, keepdim, plan.out(), indices});
  plan.copy(plan.out(1), indices);
}

// For operators that do not themselves cast to the dtype that the caller asked for.
void along_in_out_dtype(Plan& plan, const Tensor& self, Value dim) {
  Tensor out = plan.out();
  plan.call_listed(plan.kernel.aclnn, {plan.as(out.dtype, self), dim, out});
}

void norm(Plan& plan, const Tensor& self, Value order, Value dims, Value keepdim) {
  Tensor out = plan.out();
  decline_if(!out.is(kCoreFloats), "CANN has no norm in double precision");
  plan.call(LinalgVectorNorm, {self, order.real(2), dims, keepdim, out});
}

// CANN's correction is an integer. Any other is applied to the uncorrected result.
template <bool kRoot, bool kWithMean>
void spread(Plan& plan, const Tensor& self, Value dims, Value given_correction, Value keepdim) {
  Tensor out = plan.out();
  double correction = given_correction.real(1);
  double count = static_cast<double>(self.numel()) / out.numel();
  bool rescale = correction != std::floor(correction) || correction < 0 || correction >= count;
  int64_t whole = rescale ? 0 : correction;
  if (kWithMean) {
    plan.call(kRoot ? StdMean : VarMean, {self, dims, whole, keepdim, out, plan.out(1)});
  } else {
    plan.call(kRoot ? Std : VarCorrection, {self, dims, whole, keepdim, out});
  }
  if (!rescale) return;
  double factor = count / std::max(0.0, count - correction);
  plan.call(Muls, {out, kRoot ? std::sqrt(factor) : factor, out});
}

void running_extreme(Plan& plan, Value self, Value values, Value indices, Value dim) {
  plan.call_listed(plan.kernel.aclnn, {self, dim, values, indices});
}

void histogram(Plan& plan, const Tensor& self, Value, double low, double high) {
  decline_if(low == high, "the range comes from the data, and has to be checked first");
  self.numel() == 0 ? plan.fill(plan.out(), 0) : in_schema_order(plan);
}

constexpr const char* kSpreadArguments = "self dim correction keepdim";

const Kernels kernels{
    {"aten::sum.dim_IntList", "self dim keepdim dtype", kStrided, ReduceSum},
    {"aten::nansum", "self dim keepdim dtype", kStrided,
     aclnn<In, Axes, Flag, OutDtype, Out>("ReduceNansum", kSortable | kBool)},
    {"aten::mean.dim", "self dim keepdim dtype", kStrided,
     aclnn<In, Axes, Flag, OutDtype, Out>("Mean", kNumbers | kComplex)},
    {"aten::prod", "self dtype", kStrided, aclnn<In, OutDtype, Out>("Prod", kAll)},
    {"aten::prod.dim_int", "self dim keepdim dtype", kStrided,
     aclnn<In, Int, Flag, OutDtype, Out>("ProdDim", kAll)},
    {"aten::logsumexp", "self dim keepdim", kStrided,
     aclnn<In, Axes, Flag, Out>("LogSumExp", kSortable | kBool)},
    {"aten::linalg_vector_norm", "self ord dim keepdim dtype", kStrided, norm},
    {"aten::norm.ScalarOpt_dim", "self p dim keepdim", kStrided, norm},
    {"aten::norm.ScalarOpt_dim_dtype", "self p dim keepdim dtype", kStrided, norm},
    {"aten::renorm", "self p dim maxnorm", kStrided,
     aclnn<In, Scalar, Int, Scalar, Out>("Renorm", kCoreFloats)},
    {"aten::var.correction", kSpreadArguments, kStrided, spread<false, false>},
    {"aten::var_mean.correction", kSpreadArguments, kStrided, spread<false, true>},
    {"aten::std.correction", kSpreadArguments, kStrided, spread<true, false>},
    {"aten::std_mean.correction", kSpreadArguments, kStrided, spread<true, true>},

    {"aten::all", "self", kStrided, truth_of_all, All},
    {"aten::all.dim", "self dim keepdim", kStrided, truth_along, All},
    {"aten::all.dims", "self dim keepdim", kStrided, truth_along, All},
    {"aten::any", "self", kStrided, truth_of_all, Any},
    {"aten::any.dim", "self dim keepdim", kStrided, truth_along, Any},
    {"aten::any.dims", "self dim keepdim", kStrided, truth_along, Any},

    {"aten::max", "self", kStrided, aclnn<In, Out>("Max", kReals)},
    {"aten::min", "self", kStrided, aclnn<In, Out>("Min", kReals)},
    {"aten::amax", "self dim keepdim", kStrided, aclnn<In, Axes, Flag, Out>("Amax", kReals)},
    {"aten::amin", "self dim keepdim", kStrided, aclnn<In, Axes, Flag, Out>("Amin", kReals)},
    {"aten::aminmax", "self dim keepdim", kStrided,
     aclnn<In, Axes, Flag, Out, Out>("Aminmax", kReals)},
    {"aten::max.dim", "self dim keepdim", kStrided,
     aclnn<In, Int, Flag, Out, AuxOut>("MaxDim", kWithIndices)},
    {"aten::min.dim", "self dim keepdim", kStrided, min_along},
    {"aten::argmax", "self dim keepdim", kStrided, arg_extreme,
     aclnn<In, Int, Flag, AuxOut>("ArgMax", kNumbers)},
    {"aten::argmin", "self dim keepdim", kStrided, arg_extreme,
     aclnn<In, Int, Flag, AuxOut>("ArgMin", kNumbers)},

    {"aten::cumsum", "self dim dtype", kStrided,
     aclnn<In, Int, OutDtype, Out>("Cumsum", kNumbers | kComplex)},
    {"aten::cumprod", "self dim dtype", kStrided, along_in_out_dtype,
     aclnn<In, Scalar, OutDtype, Out>("Cumprod", kNumbers)},
    {"aten::_cummax_helper", "self values indices dim", kStrided, running_extreme,
     aclnn<In, Int, Out, AuxOut>("Cummax", kReals)},
    {"aten::_cummin_helper", "self values indices dim", kStrided, running_extreme,
     aclnn<In, Int, Out, AuxOut>("Cummin", kReals)},

    {"aten::sort.stable", "self stable dim descending", kStrided,
     aclnn<In, Flag, Int, Flag, Out, AuxOut>("Sort", kSortable)},
    {"aten::topk", "self k dim largest sorted", kStrided,
     aclnn<In, Int, Int, Flag, Flag, Out, AuxOut>("Topk", kNumbers)},
    {"aten::kthvalue", "self k dim keepdim", kStrided,
     aclnn<In, Int, Int, Flag, Out, AuxOut>("Kthvalue", kSortable)},
    {"aten::median", "self", kStrided, aclnn<In, Out>("Median", kSortable)},
    {"aten::nanmedian", "self", kStrided, aclnn<In, Out>("NanMedian", kSortable)},
    {"aten::median.dim", "self dim keepdim", kStrided,
     aclnn<In, Int, Flag, Out, AuxOut>("MedianDim", kSortable)},
    {"aten::nanmedian.dim", "self dim keepdim", kStrided,
     aclnn<In, Int, Flag, Out, AuxOut>("NanMedianDim", kSortable)},
    {"aten::histc", "self bins min max", kStrided, histogram,
     aclnn<In, Int, Scalar, Scalar, Out>("Histc", kF16 | kF32)},
};

}  // namespace
}  // namespace npu
