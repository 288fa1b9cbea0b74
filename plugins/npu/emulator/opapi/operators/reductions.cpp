// Reductions, scans, sorting and counting.
#include <ATen/ops/_unique.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/std_mean.h>
#include <ATen/ops/unique_consecutive.h>
#include <ATen/ops/unique_dim.h>
#include <ATen/ops/var_mean.h>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

// An empty list of axes means all of them.
Shape axes(In x, Ints dims) {
  Shape all(x.dim());
  std::iota(all.begin(), all.end(), 0);
  return dims.empty() ? all : dims.vec();
}

// A result for the whole tensor goes into an output of shape [] or [1].
Tensor single(In value, In out) { return out.dim() == 1 ? value.view({1}) : value; }

Tensor wanted(bool is_wanted, In result) { return is_wanted ? result : Tensor(); }

// What UniqueConsecutive takes for no axis.
constexpr int64_t kNoAxis = 1000;

// CANN counts bools in float32 if there are fewer than 2^24. It takes a negative axis for a short
// one.
bool countsInFloat(In x, Ints dims, Dtype dtype) {
  int64_t count = 1;
  for (const int64_t dim : dims) count *= dim < 0 || x.dim() == 0 ? 1 : x.size(dim);
  return x.scalar_type() == at::kBool && dtype == at::kLong && count < 1 << 24;
}

// The result of an empty reduction is filled in from a real number.
void fillsOnlyReals(const Call& call) {
  require(call.tensors[0].numel() > 0 || !(only(call.tensors[1].dtype) & COMPLEX), kRefused,
          "an empty tensor cannot have a complex result");
}

void keepsItsKind(const Call& call) {
  const DataType from = call.tensors[0].dtype, to = call.tensors[1].dtype;
  require(c10::canCast(scalarType(from), scalarType(to)), kRefused, nameOf(from),
          " can't be cast to ", nameOf(to));
}

void prodAxisOfScalar(const Call& call) {
  require(
      settings.cann >= kCann90 || call.tensors[0].rank() > 0 || call.arguments[1].word.integer == 0,
      kRefused, "a tensor of no dimensions has only axis 0");
}

void vectorNormOf85(const Call& call) {
  if (settings.cann >= kCann90) return;
  const auto given = call.arguments[1].numbers[0].value();
  const double order = std::visit([](auto number) { return double(std::real(number)); }, given);
  require(order == 0 || order == 1 || order == 2 || order == 3 || std::isinf(order), kRefused,
          "there is no norm of order ", std::to_string(order));
  if (call.tensors[1].dtype != kFloat) agree::inDtype<0, 5>(call);
}

// The sort beneath the order statistics takes no bfloat16 along an axis of one element.
void requireSortable(const Layout& x, int64_t axis, Status status) {
  const bool single = x.rank() == 0 || (0 <= axis && axis < x.rank() && x.shape[axis] == 1);
  require(x.dtype != kBFloat16 || !single, status, "it cannot sort one element of BFLOAT16");
}

void medianOfAllSorts(const Call& call) {
  const Layout& x = call.tensors[0];
  if (x.rank() > 0) requireSortable(x, x.rank() - 1, kRefused);
}

void medianSorts(const Call& call) {
  const Layout& x = call.tensors[0];
  requireSortable(x, axisArgument(call, 1), x.rank() ? kRefused : byTiling(call));
}

void nanMedianSorts(const Call& call) {
  if (call.tensors[0].rank() > 0) medianSorts(call);
}

void kthValueSorts(const Call& call) {
  requireSortable(call.tensors[0], axisArgument(call, 2), byTiling(call));
}

void countsFitUniques(const Call& call) {
  const bool with_inverse = call.arguments[2].word.integer, counts = call.arguments[3].word.integer;
  require(!(with_inverse || counts) || call.tensor(5).shape == call.tensor(0).shape, kRefused,
          "the inverse must have the shape of the input");
  require(!counts || call.tensor(6).shape == call.tensor(4).shape, kRefused,
          "the counts must have the shape of the values");
}

// A tensor of no dimensions is its own result, which a memcpy delivers.
bool reducesScalar(const Call& call) {
  return call.tensors[0].rank() == 0 && call.tensors[0].dtype == call.tensors[1].dtype;
}

// For the operators that cast first, and then pick a kernel.
template <Dtypes on_cores>
bool resultOnAiCpu(const Call& call) {
  return !(only(call.tensors[1].dtype) & on_cores);
}

template <Dtypes on_cores>
bool accumulatesOnce(const Call& call) {
  return reducesScalar(call) || resultOnAiCpu<on_cores>(call);
}

constexpr Limits kExtremes =
    reduction({REALS | BOOL}).check(agree::inDtype<0, 3>).aiCpu(F64 | I16).once(reducesScalar);
constexpr Limits kExtremesWithIndices =
    reduction({FLOATS | I64 | BOOL, FLOATS | I64 | BOOL, INDEX}).check(agree::inDtype<0, 3>);
constexpr Limits kMediansOfAll =
    takes({FLOATS | INTS}).check(agree::inDtype<0, 1>).check(medianOfAllSorts).aiCpu(INTS);
constexpr Limits kMedians =
    reduction({FLOATS | INTS, FLOATS | INTS, I64}).check(agree::inDtype<0, 3>).aiCpu(INTS);

}  // namespace

ACLNN(ReduceSum,
      reduction({STANDARD}).check(fillsOnlyReals).once(accumulatesOnce<FLOATS | INDEX | BOOL>),
      [](In x, OptInts dims, bool keep, Dtype dtype, Out) {
        if (countsInFloat(x, axes(x, dims), dtype))
          return x.sum(axes(x, dims), keep, at::kFloat).to(dtype);
        return x.sum(axes(x, dims), keep, dtype);
      });
ACLNN(ReduceNansum,
      reduction({FLOATS | INTS | BOOL})
          .check(keepsItsKind)
          .once(resultOnAiCpu<FLOATS | INDEX | BOOL>),
      [](In x, OptInts dims, bool keep, Dtype dtype, Out) {
        return x.nansum(axes(x, dims), keep, dtype);
      });
ACLNN(Mean,
      reduction({REALS | COMPLEX})
          .check(keepsItsKind)
          .check(fillsOnlyReals)
          .once(accumulatesOnce<FLOATS>),
      [](In x, OptInts dims, bool keep, Dtype dtype, Out) {
        return x.mean(axes(x, dims), keep, dtype);
      });
ACLNN(Prod,
      takes({STANDARD}).check(fillsOnlyReals).once(accumulatesOnce<FLOATS | INDEX | BYTES | BOOL>),
      [](In x, Dtype dtype, Out out) { return single(x.prod(dtype), out); });
ACLNN(ProdDim,
      reduction({STANDARD})
          .check(fillsOnlyReals)
          .check(prodAxisOfScalar)
          .once(accumulatesOnce<FLOATS | INDEX | BYTES | BOOL>),
      [](In x, int64_t dim, bool keep, Dtype dtype, Out) { return x.prod(dim, keep, dtype); });
ACLNN(All, reduction({REALS | BOOL, U8 | BOOL}), [](In x, OptInts dims, bool keep, Out) {
  return x.to(at::kBool).all(Ints(axes(x, dims)), keep);
});
ACLNN(Any, reduction({REALS | BOOL, BOOL}), [](In x, OptInts dims, bool keep, Out) {
  return x.to(at::kBool).any(Ints(axes(x, dims)), keep);
});
ACLNN(Amax, kExtremes, [](In x, OptInts dims, bool keep, Out) { return x.amax(dims, keep); });
ACLNN(Amin, kExtremes, [](In x, OptInts dims, bool keep, Out) { return x.amin(dims, keep); });
ACLNN(Aminmax, kExtremes, [](In x, OptInts dims, bool keep, Out, Out) {
  return std::tuple(x.amin(dims, keep), x.amax(dims, keep));
});
ACLNN(AminmaxDim, reduction({REALS | BOOL}),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.aminmax(dim, keep); });
ACLNN(AminmaxAll, takes({REALS | BOOL}), [](In x, Out, Out) { return x.aminmax(); });
ACLNN(Max, takes({REALS | BOOL}).aiCpu(F64 | I16),
      [](In x, Out out) { return single(x.max(), out); });
ACLNN(Min, takes({REALS | BOOL}).aiCpu(F64 | I16),
      [](In x, Out out) { return single(x.min(), out); });
ACLNN(MaxDim, kExtremesWithIndices,
      [](In x, int64_t dim, bool keep, Out, Out) { return x.max(dim, keep); });
ACLNN(MinDim, kExtremesWithIndices,
      [](In x, int64_t dim, bool keep, Out, Out) { return x.min(dim, keep); });
ACLNN(ArgMax, reduction({REALS, INDEX}).aiCpu(F64 | I16 | BYTES),
      [](In x, int64_t dim, bool keep, Out) {
        // Its kernel counts in int32.
        return x.argmax(dim, keep).to(at::kInt);
      });
ACLNN(ArgMin, reduction({REALS, INDEX}),
      [](In x, int64_t dim, bool keep, Out) { return x.argmin(dim, keep); });
ACLNN(LogSumExp, reduction({FLOATS | INTS | BOOL, FLOATS}),
      [](In x, OptInts dims, bool keep, Out) { return x.logsumexp(axes(x, dims), keep); });
ACLNN(Std, reduction({FLOATS}), [](In x, OptInts dims, int64_t correction, bool keep, Out) {
  return x.std(axes(x, dims), at::Scalar(correction), keep);
});
ACLNN(StdMeanCorrection, reduction({FLOATS}).check(agree::inDtype<0, 4, 5>),
      [](In x, OptInts dims, int64_t correction, bool keep, Out, Out) {
        return at::std_mean(x, axes(x, dims), at::Scalar(correction), keep);
      });
ACLNN(VarCorrection, reduction({FLOATS}),
      [](In x, OptInts dims, int64_t correction, bool keep, Out) {
        return x.var(axes(x, dims), at::Scalar(correction), keep);
      });
ACLNN(VarMean, reduction({F16 | F32}),
      [](In x, OptInts dims, int64_t correction, bool keep, Out, Out) {
        return at::var_mean(x, axes(x, dims), at::Scalar(correction), keep);
      });
ACLNN(Norm, reduction({FLOATS}), [](In x, Scalar p, OptInts dims, bool keep, Out) {
  return at::linalg_vector_norm(x, p, axes(x, dims), keep);
});
ACLNN(LinalgVectorNorm, reduction({FLOATS}).check(vectorNormOf85),
      [](In x, Scalar p, OptInts dims, bool keep, Dtype dtype, Out) {
        return at::linalg_vector_norm(x.to(dtype), p, axes(x, dims), keep);
      });
ACLNN_TWINS(Renorm, takes({FLOATS}).rank(2, 8).check(sameShape),
            [](In x, Scalar p, int64_t dim, Scalar limit, Out) { return x.renorm(p, dim, limit); });
ACLNN(Trace, takes({STANDARD, FLOATS | COMPLEX | F64 | I64}).rank(0, 2),
      [](In x, Out) { return x.diagonal().sum(); });
ACLNN(Median, kMediansOfAll, [](In x, Out out) { return single(x.median(), out); });
ACLNN(NanMedian, kMediansOfAll, [](In x, Out out) { return single(x.nanmedian(), out); });
ACLNN(MedianDim, kMedians.check(medianSorts),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.median(dim, keep); });
ACLNN(NanMedianDim, kMedians.check(nanMedianSorts),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.nanmedian(dim, keep); });
ACLNN(Kthvalue,
      takes({FLOATS | INTS, FLOATS | INTS, I64})
          .check(agree::inDtype<0, 4>)
          .check(kthValueSorts)
          .aiCpu(INTS),
      [](In x, int64_t k, int64_t dim, bool keep, Out, Out) { return x.kthvalue(k, dim, keep); });

ACLNN(Cumsum, takes({STANDARD, REALS | COMPLEX}).check(sameShape).once(resultOnAiCpu<FLOATS | I32>),
      [](In x, int64_t dim, Dtype dtype, Out) { return x.cumsum(dim, dtype); });
ACLNN(Cumprod, takes({REALS | WIDE_UINTS}).check(sameShape).once(),
      [](In x, Scalar dim, Dtype dtype, Out) { return x.cumprod(dim.toLong(), dtype); });
ACLNN(Cummax, takes({REALS | BOOL, REALS | BOOL, INDEX}).rank(1, 8).check(sameShape).once(),
      [](In x, int64_t dim, Out, Out) { return x.cummax(dim); });
ACLNN(Cummin, takes({REALS | BOOL, REALS | BOOL, INDEX}).check(sameShape).aiCpu(F64 | I16 | I64),
      [](In x, int64_t dim, Out, Out) { return x.cummin(dim); });

ACLNN(Sort, takes({FLOATS | INTS | BOOL, REALS | BOOL, I64}).check(sameShape).aiCpu(INTS | BOOL),
      [](In x, bool stable, int64_t dim, bool descending, Out, Out) {
        return x.sort(std::optional(stable), dim, descending);
      });
ACLNN(Argsort, takes({FLOATS | INTS, I64}).check(sameShape),
      [](In x, int64_t dim, bool descending, Out) { return x.argsort(dim, descending); });
ACLNN(Topk, takes({REALS, REALS, I64}).check(agree::inDtype<0, 5>).aiCpu(F64 | INTS),
      [](In x, int64_t k, int64_t dim, bool largest, bool sorted, Out, Out) {
        return x.topk(k, dim, largest, sorted);
      });
ACLNN(SearchSorted, moves({INTS | F32 | F16 | F64, INTS | F32 | F16 | F64, I64, INDEX}).once(),
      [](In sorted, In x, bool narrow, bool right, Opt sorter, Out) {
        return at::searchsorted(sorted, x, narrow, right, std::nullopt, sorter);
      });
ACLNN(SearchSorteds, moves({INTS | F32 | F16 | F64, I64, INDEX}).rank(0, 1),
      [](In sorted, Scalar x, bool narrow, bool right, Opt sorter, Out) {
        return at::searchsorted(sorted, x, narrow, right, std::nullopt, sorter);
      });
ACLNN(Bincount, takes({INTS, INTS | F32 | F16 | F64 | BOOL, INDEX | F32 | F64}),
      [](In x, Opt weights, int64_t least, Out out) {
        return x.bincount(weights, least).to(out.dtype());
      });
ACLNN(Histc, takes({INTS | F32 | F16}), [](In x, int64_t bins, Scalar low, Scalar high, Out out) {
  const Tensor real = x.is_floating_point() ? x : x.to(at::kDouble);
  // Bounds this close count as equal, which asks for the range of the data.
  const bool equal = std::abs(high.toFloat() - low.toFloat()) < 1e-6f;
  return (equal ? real.histc(bins) : real.histc(bins, low, high)).to(out.dtype());
});

ACLNN(Unique, moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, I64}),
      [](In x, bool sorted, bool with_inverse, Sized, Sized) {
        const auto [values, inverse] = at::_unique(x, sorted, with_inverse);
        return std::tuple(values, wanted(with_inverse, inverse));
      });
ACLNN(Unique2,
      moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, I64})
          .dense({1, 2, 3})
          .check(countsFitUniques),
      [](In x, bool sorted, bool with_inverse, bool with_counts, Sized, Sized, Sized) {
        const auto [values, inverse, counts] = at::_unique2(x, sorted, true, true);
        return std::tuple(values, wanted(with_inverse || with_counts, inverse),
                          wanted(with_counts, counts));
      });
ACLNN(UniqueDim,
      moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, I64}).dense({1, 2, 3}),
      [](In x, bool sorted, bool, int64_t dim, Sized, Sized, Sized) {
        return at::unique_dim(x, dim, sorted, true, true);
      });
ACLNN(UniqueConsecutive,
      moves({STANDARD | WIDE_UINTS, STANDARD | WIDE_UINTS, INDEX}).dense({1, 2, 3}),
      [](In x, bool with_inverse, bool with_counts, int64_t dim, Sized, Sized, Sized) {
        const auto [values, inverse, counts] = at::unique_consecutive(
            x, true, true, dim == kNoAxis ? std::nullopt : std::optional(dim));
        return std::tuple(values, wanted(with_inverse, inverse), wanted(with_counts, counts));
      });

// npu_max and its gradient.
LEGACY(ArgMaxWithValue, "dimension keep_dims", moves({FLOATS | I64, I32, FLOATS | I64}),
       [](In x, Out, Out, int64_t dim, bool keep) {
         const auto [values, indices] = x.max(dim, keep);
         return std::tuple(indices, values);
       });
LEGACY(ArgMaxGrad, "dimension", moves({FLOATS, I32, FLOATS}),
       [](In x, In indices, In values, Out, int64_t dim) {
         return x.scatter(dim, wide(indices).unsqueeze(dim), values.unsqueeze(dim));
       });

}  // namespace emulator
