// Reductions, scans, sorting and counting.
#include <ATen/ops/_unique.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/std_mean.h>
#include <ATen/ops/unique_consecutive.h>
#include <ATen/ops/unique_dim.h>
#include <ATen/ops/var_mean.h>

#include "opapi/kernel.h"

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

}  // namespace

ACLNN(ReduceSum, reduction({STANDARD}), [](In x, OptInts dims, bool keep, Dtype dtype, Out) {
  return x.sum(axes(x, dims), keep, dtype);
});
ACLNN(ReduceNansum, reduction({FLOATS | INTS | BOOL}),
      [](In x, OptInts dims, bool keep, Dtype dtype, Out) {
        return x.nansum(axes(x, dims), keep, dtype);
      });
ACLNN(Mean, reduction({REALS | COMPLEX}), [](In x, OptInts dims, bool keep, Dtype dtype, Out) {
  return x.mean(axes(x, dims), keep, dtype);
});
ACLNN(Prod, takes({STANDARD}),
      [](In x, Dtype dtype, Out out) { return single(x.prod(dtype), out); });
ACLNN(ProdDim, reduction({STANDARD}),
      [](In x, int64_t dim, bool keep, Dtype dtype, Out) { return x.prod(dim, keep, dtype); });
ACLNN(All, reduction({REALS | BOOL, U8 | BOOL}), [](In x, OptInts dims, bool keep, Out) {
  return x.to(at::kBool).all(Ints(axes(x, dims)), keep);
});
ACLNN(Any, reduction({REALS | BOOL, BOOL}), [](In x, OptInts dims, bool keep, Out) {
  return x.to(at::kBool).any(Ints(axes(x, dims)), keep);
});
ACLNN(Amax, reduction({REALS | BOOL}),
      [](In x, OptInts dims, bool keep, Out) { return x.amax(dims, keep); });
ACLNN(Amin, reduction({REALS | BOOL}),
      [](In x, OptInts dims, bool keep, Out) { return x.amin(dims, keep); });
ACLNN(Aminmax, reduction({REALS | BOOL}), [](In x, OptInts dims, bool keep, Out, Out) {
  return std::tuple(x.amin(dims, keep), x.amax(dims, keep));
});
ACLNN(AminmaxDim, reduction({REALS | BOOL}),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.aminmax(dim, keep); });
ACLNN(AminmaxAll, takes({REALS | BOOL}), [](In x, Out, Out) { return x.aminmax(); });
ACLNN(Max, takes({REALS | BOOL}), [](In x, Out out) { return single(x.max(), out); });
ACLNN(Min, takes({REALS | BOOL}), [](In x, Out out) { return single(x.min(), out); });
ACLNN(MaxDim, reduction({FLOATS | I64 | BOOL, FLOATS | I64 | BOOL, INDEX}),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.max(dim, keep); });
ACLNN(MinDim, reduction({FLOATS | I64 | BOOL, FLOATS | I64 | BOOL, INDEX}),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.min(dim, keep); });
ACLNN(ArgMax, reduction({REALS, INDEX}),
      [](In x, int64_t dim, bool keep, Out) { return x.argmax(dim, keep); });
ACLNN(ArgMin, reduction({REALS, INDEX}),
      [](In x, int64_t dim, bool keep, Out) { return x.argmin(dim, keep); });
ACLNN(LogSumExp, reduction({FLOATS | INTS | BOOL, FLOATS}),
      [](In x, OptInts dims, bool keep, Out) { return x.logsumexp(axes(x, dims), keep); });
ACLNN(Std, reduction({FLOATS}), [](In x, OptInts dims, int64_t correction, bool keep, Out) {
  return x.std(axes(x, dims), at::Scalar(correction), keep);
});
ACLNN(StdMeanCorrection, reduction({FLOATS}),
      [](In x, OptInts dims, int64_t correction, bool keep, Out, Out) {
        return at::std_mean(x, axes(x, dims), at::Scalar(correction), keep);
      });
ACLNN(VarCorrection, reduction({FLOATS}),
      [](In x, OptInts dims, int64_t correction, bool keep, Out) {
        return x.var(axes(x, dims), at::Scalar(correction), keep);
      });
ACLNN(VarMean, reduction({FLOATS}),
      [](In x, OptInts dims, int64_t correction, bool keep, Out, Out) {
        return at::var_mean(x, axes(x, dims), at::Scalar(correction), keep);
      });
ACLNN(Norm, reduction({FLOATS}), [](In x, Scalar p, OptInts dims, bool keep, Out) {
  return at::linalg_vector_norm(x, p, axes(x, dims), keep);
});
ACLNN(LinalgVectorNorm, reduction({FLOATS}),
      [](In x, Scalar p, OptInts dims, bool keep, Dtype dtype, Out) {
        return at::linalg_vector_norm(x.to(dtype), p, axes(x, dims), keep);
      });
ACLNN_TWINS(Renorm, takes({FLOATS}).check(sameShape),
            [](In x, Scalar p, int64_t dim, Scalar limit, Out) { return x.renorm(p, dim, limit); });
ACLNN(Trace, takes({STANDARD, FLOATS | COMPLEX | F64 | I64}).rank(0, 2),
      [](In x, Out) { return x.diagonal().sum(); });
ACLNN(Median, takes({FLOATS | INTS}), [](In x, Out out) { return single(x.median(), out); });
ACLNN(NanMedian, takes({FLOATS | INTS}), [](In x, Out out) { return single(x.nanmedian(), out); });
ACLNN(MedianDim, reduction({FLOATS | INTS, FLOATS | INTS, I64}),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.median(dim, keep); });
ACLNN(NanMedianDim, reduction({FLOATS | INTS, FLOATS | INTS, I64}),
      [](In x, int64_t dim, bool keep, Out, Out) { return x.nanmedian(dim, keep); });
ACLNN(Kthvalue, takes({FLOATS | INTS, FLOATS | INTS, I64}),
      [](In x, int64_t k, int64_t dim, bool keep, Out, Out) { return x.kthvalue(k, dim, keep); });

ACLNN(Cumsum, takes({STANDARD, REALS | COMPLEX}).check(sameShape),
      [](In x, int64_t dim, Dtype dtype, Out) { return x.cumsum(dim, dtype); });
ACLNN(Cumprod, takes({REALS | WIDE_UINTS}).check(sameShape),
      [](In x, Scalar dim, Dtype dtype, Out) { return x.cumprod(dim.toLong(), dtype); });
ACLNN(Cummax, takes({REALS | BOOL, REALS | BOOL, INDEX}).check(sameShape),
      [](In x, int64_t dim, Out, Out) { return x.cummax(dim); });
ACLNN(Cummin, takes({REALS | BOOL, REALS | BOOL, INDEX}).check(sameShape),
      [](In x, int64_t dim, Out, Out) { return x.cummin(dim); });

ACLNN(Sort, takes({REALS | BOOL, REALS | BOOL, I64}).check(sameShape),
      [](In x, bool stable, int64_t dim, bool descending, Out, Out) {
        return x.sort(std::optional(stable), dim, descending);
      });
ACLNN(Argsort, takes({FLOATS | INTS, I64}).check(sameShape),
      [](In x, int64_t dim, bool descending, Out) { return x.argsort(dim, descending); });
ACLNN(Topk, takes({REALS, REALS, I64}),
      [](In x, int64_t k, int64_t dim, bool largest, bool sorted, Out, Out) {
        return x.topk(k, dim, largest, sorted);
      });
ACLNN(SearchSorted, moves({INTS | F32 | F16 | F64, INTS | F32 | F16 | F64, I64, INDEX}),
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
  return (x.is_floating_point() ? x : x.to(at::kDouble)).histc(bins, low, high).to(out.dtype());
});

ACLNN(Unique, moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, I64}),
      [](In x, bool sorted, bool with_inverse, Sized, Sized) {
        const auto [values, inverse] = at::_unique(x, sorted, with_inverse);
        return std::tuple(values, wanted(with_inverse, inverse));
      });
ACLNN(Unique2, moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, I64}),
      [](In x, bool sorted, bool with_inverse, bool with_counts, Sized, Sized, Sized) {
        const auto [values, inverse, counts] = at::_unique2(x, sorted, true, true);
        return std::tuple(values, wanted(with_inverse || with_counts, inverse),
                          wanted(with_counts, counts));
      });
ACLNN(UniqueDim, moves({REALS | WIDE_UINTS | BOOL, REALS | WIDE_UINTS | BOOL, I64}),
      [](In x, bool sorted, bool, int64_t dim, Sized, Sized, Sized) {
        return at::unique_dim(x, dim, sorted, true, true);
      });
ACLNN(UniqueConsecutive, moves({STANDARD | WIDE_UINTS, STANDARD | WIDE_UINTS, INDEX}),
      [](In x, bool with_inverse, bool with_counts, int64_t dim, Sized, Sized, Sized) {
        const auto [values, inverse, counts] = at::unique_consecutive(
            x, true, true, dim == kNoAxis ? std::nullopt : std::optional(dim));
        return std::tuple(values, wanted(with_inverse, inverse), wanted(with_counts, counts));
      });

}  // namespace emulator
