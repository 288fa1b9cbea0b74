// Reductions, scans and order statistics.
#include <algorithm>
#include <cmath>

#include "kernels/indexing.h"

namespace npu {
namespace {

constexpr Dtypes kSortable = kCoreFloats | kIntegers;
constexpr Dtypes kWithIndices = kCoreFloats | kI64 | kBool;

const auto Any = aclnn<In, Axes, Flag, AuxOut>("Any", kReals);
const auto Amax = aclnn<In, Axes, Flag, Out>("Amax", kReals);
const auto ArgMax = aclnn<In, Int, Flag, AuxOut>("ArgMax", kNumbers);
const auto ArgMin = aclnn<In, Int, Flag, AuxOut>("ArgMin", kNumbers);
const auto MinDim = aclnn<In, Int, Flag, Out, AuxOut>("MinDim", kWithIndices);
const auto LinalgVectorNorm =
    aclnn<In, Scalar, Axes, Flag, OutDtype, Out>("LinalgVectorNorm", kCoreFloats);
const auto VarCorrection = aclnn<In, Axes, Int, Flag, Out>("VarCorrection", kCoreFloats);
const auto VarMean = aclnn<In, Axes, Int, Flag, Out, Out>("VarMean", kF16 | kF32);
const auto Std = aclnn<In, Axes, Int, Flag, Out>("Std", kCoreFloats);
const auto StdMean = aclnn<In, Axes, Int, Flag, Out, Out>("StdMeanCorrection", kCoreFloats);

int64_t length_along(const Tensor& self, int64_t dim) { return self.rank() ? self.sizes[dim] : 1; }

// CANN refuses to fill in the complex result of an empty reduction.
bool fills_complex(Plan& plan, const Tensor& self, int value) {
  bool fills = self.numel() == 0 && plan.out().is(kComplex);
  if (fills) plan.fill(plan.out(), value);
  return fills;
}

void sum(Plan& plan, const Tensor& self, Value given_dims, Value keepdim) {
  if (fills_complex(plan, self, 0)) return;
  if (!self.is(kBool) || self.numel() < 1 << 24) return in_schema_order(plan);
  // CANN counts in float32 where it finds the axes short enough, as it finds any negative one.
  Dims dims;
  for (int64_t dim : given_dims.dims()) dims.push_back(self.axis(dim));
  plan.call(ReduceSum, {self, dims, keepdim, plan.out()});
}

void product(Plan& plan, const Tensor& self) {
  if (!fills_complex(plan, self, 1)) in_schema_order(plan);
}

void product_along(Plan& plan, const Tensor& self, int64_t dim, Value keepdim) {
  if (fills_complex(plan, self, 1)) return;
  // In CANN 8.5 a tensor of no dimensions has no axis -1.
  plan.call_listed(plan.kernel.aclnn, {self, self.rank() ? dim : 0, keepdim, plan.out()});
}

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

// aclnnArgMax counts in int32 whatever its output is, so a longer axis goes in pieces.
void argmax_in_pieces(Plan& plan, const Tensor& self, int axis, bool keepdim, const Tensor& out) {
  constexpr int64_t kPiece = 1 << 30;
  int64_t length = self.sizes[axis];
  Dims sizes = self.sizes;
  sizes[axis] = (length + kPiece - 1) / kPiece;
  Tensor largest = plan.scratch(self.dtype, sizes), places = plan.scratch(DH_INT64, sizes);
  for (int64_t start = 0; start < length; start += kPiece) {
    Tensor piece = self.narrowed(axis, start, std::min(kPiece, length - start));
    Tensor place = places.narrowed(axis, start / kPiece, 1);
    plan.call(Amax, {piece, Dims{axis}, true, largest.narrowed(axis, start / kPiece, 1)});
    plan.call(ArgMax, {piece, axis, true, place});
    plan.call(Adds, {place, start, 1, place});
  }
  sizes[axis] = 1;
  Tensor best = plan.scratch(DH_INT64, sizes);
  plan.call(ArgMax, {largest, axis, true, best});
  plan.call(Gather, {places, axis, best, keepdim ? out : out.unsqueezed(axis)});
}

void arg_extreme(Plan& plan, Tensor self, Value given_dim, bool keepdim) {
  Tensor out = plan.out();
  int64_t dim = given_dim.integer();
  if (given_dim.is_none()) {
    self = plan.contiguous(self).reshaped({self.numel()});
    out = out.reshaped({});
    keepdim = false;
  }
  if (plan.kernel.aclnn == ArgMax && length_along(self, dim) > INT32_MAX) {
    return argmax_in_pieces(plan, self, self.axis(dim), keepdim, out);
  }
  plan.call_listed(plan.kernel.aclnn, {self, dim, keepdim, out});
}

// For the operators that give values and their indices along the axis in argument kDim.
template <int kDim>
void ranked(Plan& plan, const Tensor& self) {
  int64_t length = length_along(self, plan.argument(kDim).integer());
  decline_if(length > INT32_MAX, "CANN's indices are int32, and would overflow");
  if (length != 1) return in_schema_order(plan);
  // CANN cannot sort a single bfloat16, and there is nothing to choose.
  Tensor values = plan.out();
  bool drops_axis = values.rank() < self.rank();
  plan.copy(values, drops_axis ? self.selected(plan.argument(kDim).integer(), 0) : self);
  plan.fill(plan.out(1), 0);
}

// CANN refuses bfloat16 whose last axis has one element.
void median(Plan& plan, const Tensor& self) {
  bool refused = self.is(kBf16) && length_along(self, -1) == 1;
  Tensor input = refused ? plan.as(DH_FLOAT32, self) : self;
  Tensor result = plan.staged(input.dtype, plan.out());
  plan.call_listed(plan.kernel.aclnn, {input, result});
  plan.copy(plan.out(), result);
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
  double p = order.real(2);
  bool is_usual = p == 0 || p == 1 || p == 2 || p == 3 || std::isinf(p);
  decline_if(!is_usual && cann_release() < Release{9, 0}, "CANN 8.5 has no norm of this order");
  plan.call(LinalgVectorNorm, {self, p, dims, keepdim, out});
}

// CANN's correction is an integer. Any other is applied to the uncorrected result.
template <bool kRoot, bool kWithMean>
void spread(Plan& plan, const Tensor& self, Value dims, Value given_correction, Value keepdim) {
  Tensor out = plan.out();
  double correction = given_correction.real(1);
  double count = static_cast<double>(self.numel()) / out.numel();
  bool rescale = correction != std::floor(correction) || correction < 0 || correction >= count;
  decline_if(rescale && out.is(kF16 | kBf16),
             "a second rounding to half precision would lose the correction");
  int64_t whole = rescale ? 0 : correction;
  if (kWithMean) {
    plan.call(kRoot ? StdMean : VarMean, {self, dims, whole, keepdim, out, plan.out(1)});
  } else {
    plan.call(kRoot ? Std : VarCorrection, {self, dims, whole, keepdim, out});
  }
  if (!rescale) return;
  double factor = count / std::max(0.0, count - correction);
  plan.scale(out, out, kRoot ? std::sqrt(factor) : factor);
}

void running_extreme(Plan& plan, Value self, Value values, Value indices, Value dim) {
  plan.call_listed(plan.kernel.aclnn, {self, dim, values, indices});
}

void histogram(Plan& plan, const Tensor& self, Value, double low, double high) {
  decline_if(low == high, "the range comes from the data, and has to be checked first");
  decline_if(float(high) - float(low) < 1e-6f, "CANN takes bounds this close for equal ones");
  self.numel() == 0 ? plan.fill(plan.out(), 0) : in_schema_order(plan);
}

constexpr const char* kSpreadArguments = "self dim correction keepdim";

const Kernels kernels{
    {"aten::sum.dim_IntList", "self dim keepdim dtype", kStrided, sum, ReduceSum},
    {"aten::nansum", "self dim keepdim dtype", kStrided,
     aclnn<In, Axes, Flag, OutDtype, Out>("ReduceNansum", kSortable | kBool)},
    {"aten::mean.dim", "self dim keepdim dtype", kStrided,
     aclnn<In, Axes, Flag, OutDtype, Out>("Mean", kNumbers | kComplex)},
    {"aten::prod", "self dtype", kStrided, product, aclnn<In, OutDtype, Out>("Prod", kAll)},
    {"aten::prod.dim_int", "self dim keepdim dtype", kStrided, product_along,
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
    {"aten::amax", "self dim keepdim", kStrided, Amax},
    {"aten::amin", "self dim keepdim", kStrided, aclnn<In, Axes, Flag, Out>("Amin", kReals)},
    {"aten::aminmax", "self dim keepdim", kStrided,
     aclnn<In, Axes, Flag, Out, Out>("Aminmax", kReals)},
    {"aten::max.dim", "self dim keepdim", kStrided, ranked<1>,
     aclnn<In, Int, Flag, Out, AuxOut>("MaxDim", kWithIndices)},
    {"aten::min.dim", "self dim keepdim", kStrided, min_along},
    {"aten::argmax", "self dim keepdim", kStrided, arg_extreme, ArgMax},
    {"aten::argmin", "self dim keepdim", kStrided, arg_extreme, ArgMin},

    {"aten::cumsum", "self dim dtype", kStrided,
     aclnn<In, Int, OutDtype, Out>("Cumsum", kNumbers | kComplex)},
    {"aten::cumprod", "self dim dtype", kStrided, along_in_out_dtype,
     aclnn<In, Scalar, OutDtype, Out>("Cumprod", kNumbers)},
    {"aten::_cummax_helper", "self values indices dim", kStrided, running_extreme,
     aclnn<In, Int, Out, AuxOut>("Cummax", kReals)},
    {"aten::_cummin_helper", "self values indices dim", kStrided, running_extreme,
     aclnn<In, Int, Out, AuxOut>("Cummin", kReals)},

    {"aten::sort.stable", "self stable dim descending", kStrided, ranked<2>,
     aclnn<In, Flag, Int, Flag, Out, AuxOut>("Sort", kSortable)},
    {"aten::topk", "self k dim largest sorted", kStrided, ranked<2>,
     aclnn<In, Int, Int, Flag, Flag, Out, AuxOut>("Topk", kNumbers)},
    {"aten::kthvalue", "self k dim keepdim", kStrided, ranked<2>,
     aclnn<In, Int, Int, Flag, Out, AuxOut>("Kthvalue", kSortable)},
    {"aten::median", "self", kStrided, median, aclnn<In, Out>("Median", kSortable)},
    {"aten::nanmedian", "self", kStrided, median, aclnn<In, Out>("NanMedian", kSortable)},
    {"aten::median.dim", "self dim keepdim", kStrided, ranked<1>,
     aclnn<In, Int, Flag, Out, AuxOut>("MedianDim", kSortable)},
    {"aten::nanmedian.dim", "self dim keepdim", kStrided, ranked<1>,
     aclnn<In, Int, Flag, Out, AuxOut>("NanMedianDim", kSortable)},
    {"aten::histc", "self bins min max", kStrided, histogram,
     aclnn<In, Int, Scalar, Scalar, Out>("Histc", kF16 | kF32)},
};

}  // namespace
}  // namespace npu
