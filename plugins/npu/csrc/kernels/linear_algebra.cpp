// Matrix products and factorizations.
#include <cfloat>
#include <cmath>

#include "kernel.h"
#include "kernels/packed_product.h"

namespace npu {
namespace {

constexpr Dtypes kSolvable = kF32 | kF64 | kComplex;

const auto Mm = aclnn<In, In, Out, MatmulMath>("Mm", kCoreFloats, 2);
const auto BatchMatMul = aclnn<In, In, Out, MatmulMath>("BatchMatMul", kCoreFloats, 3);
const auto MmNz = aclnn<In, In, Out, MatmulMath>("MatmulWeightNz", kF16 | kBf16, 2);
const auto AddmmNz =
    aclnn<In, In, In, Scalar, Scalar, Out, MatmulMath>("AddmmWeightNz", kF16 | kBf16, 2);
const auto Mv = aclnn<In, In, Out, MatmulMath>("Mv", kCoreFloats, 2).since({9, 0}, kBf16);
const auto Addmv =
    aclnn<In, In, In, Scalar, Scalar, Out, MatmulMath>("Addmv", kNumbers, 1).since({9, 0}, kBf16);
const auto Baddbmm = aclnn<In, In, In, Scalar, Scalar, Out, MatmulMath>("Baddbmm", kCoreFloats, 3);
const auto Dot = aclnn<In, In, Out>("Dot", kCoreFloats | kI8 | kU8 | kI32, 1);
const auto Inverse = aclnn<In, Out>("Inverse", kF32);
const auto Slogdet = aclnn<In, Out, Out>("Slogdet", kF32);
const auto LinalgQr = aclnn<In, Int, Out, Out>("LinalgQr", kSolvable);
const auto Svd = aclnn<In, Flag, Flag, AuxOut, Out, Out>("Svd", kF32 | kF64);
const auto TriangularSolve =
    aclnn<In, In, Flag, Flag, Flag, Out, Out>("TriangularSolve", kSolvable);

void product(Plan& plan, const Tensor& left) {
  left.numel() == 0 ? plan.fill(plan.out(), 0) : in_schema_order(plan);
}

// CANN takes a factor within float32's epsilon of 0 or of 1 for that number.
void require_distinct_factors(const Tensor& out, Value beta, Value alpha) {
  for (Value factor : {beta, alpha}) {
    auto is_taken_for = [&](float number) {
      return !factor.equals(number) && std::abs(float(factor.real()) - number) <= FLT_EPSILON;
    };
    decline_if(is_taken_for(0) || (out.is(kF64) && is_taken_for(1)),
               "CANN would round a factor to 0 or 1");
  }
}

// beta * self + alpha * (left @ right). With a beta of 0, torch ignores even a NaN in self.
void add_product(Plan& plan, const Tensor& self, const Tensor& left, Value right, Value beta,
                 Value alpha) {
  Tensor out = plan.out();
  if (left.numel() == 0) {
    if (beta.equals(0)) return plan.fill(out, 0);
    return plan.scale(out, self.expanded(out.sizes), beta);
  }
  // Only aclnnBaddbmm can scale a product before it is rounded, which float16 attention relies on.
  const bool scales_itself = plan.kernel.aclnn == Baddbmm && !alpha.equals(1);
  if (beta.equals(0) && plan.kernel.alternative && out.is(kCoreFloats) && !scales_itself) {
    plan.call_listed(plan.kernel.alternative, {left, right, out});
    if (!alpha.equals(1)) plan.scale(out, out, alpha);
    return;
  }
  require_distinct_factors(out, beta, alpha);
  if (plan.kernel.aclnn == Addmv) {
    // With an alpha of 0 as well, it would multiply self by 0.
    Tensor addend = beta.equals(0) ? plan.full(out.dtype, out.sizes, 0) : self.expanded(out.sizes);
    return plan.call(Addmv, {addend, left, right, alpha, beta, out});
  }
  plan.call_listed(plan.kernel.aclnn, {self, left, right, beta, alpha, out});
}

// CANN reads one packed operand: the right one, as a whole matrix in FRACTAL_NZ or its transpose.
// It would read float32 in blocks of 8 columns, where ours have 16.
void require_nz_weight(const Tensor& left, const Tensor& right) {
  const dh_packing* packing = right.packing;
  decline_if(left.packing || !packing || acl::Format(packing->format) != acl::Format::kFractalNz ||
                 packing->rank != 2 || packing->dtype != right.dtype,
             "only a matrix on the right can be packed, in FRACTAL_NZ");
  const Tensor stored = right.is_contiguous() ? right : right.transposed();
  decline_if(!stored.is_contiguous() || stored.sizes != Dims(std::span(packing->sizes, 2)) ||
                 !right.is(MmNz->dtypes) || right.sizes[0] < 2 || right.sizes[1] < 2,
             "CANN does not take this view of a packed matrix");
}

void mm(Plan& plan, const Tensor& left, const Tensor& right) {
  if (!left.packing && !right.packing) return product(plan, left);
  packed_product(plan, left, right, {}, plan.out());
}

void addmm(Plan& plan, const Tensor& self, const Tensor& left, const Tensor& right, Value beta,
           Value alpha) {
  if (!self.packing && !left.packing && !right.packing)
    return add_product(plan, self, left, plan.argument(2), beta, alpha);
  require_nz_weight(left, right);
  Tensor out = plan.out();
  decline_if(self.packing, "the addend is packed");
  const bool is_bias = self.rank() && self.numel() == out.sizes[1] && self.sizes[-1] != 1;
  if (!beta.equals(0)) {
    decline_if(!is_bias, "half precision would be rounded twice");
    require_distinct_factors(out, beta, alpha);
    return plan.call(AddmmNz, {self, left, right, beta, alpha, out});
  }
  plan.call(MmNz, {left, right, out});
  if (!alpha.equals(1)) plan.scale(out, out, alpha);
}

const Operator* adding(const char* name, int max_rank) {
  return aclnn<In, In, In, Scalar, Scalar, Out, MatmulMath>(name, kCoreFloats, max_rank);
}

Dims batch_of_squares(const Tensor& matrix) {
  decline_if(matrix.rank() < 2 || matrix.sizes[-1] != matrix.sizes[-2] || !matrix.numel() ||
                 !matrix.is(kF32),
             "it takes square matrices of float32");
  return Dims(std::span(matrix.sizes.begin(), matrix.rank() - 2));
}

void inverse(Plan& plan, const Tensor& matrix) {
  batch_of_squares(matrix);
  plan.call(Inverse, {matrix, plan.make_output(matrix.dtype, matrix.sizes)});
}

void log_determinant(Plan& plan, const Tensor& matrix) {
  const Tensor sign = plan.scratch(matrix.dtype, batch_of_squares(matrix));
  plan.call(Slogdet, {matrix, sign, plan.make_output(matrix.dtype, sign.sizes)});
}

void qr(Plan& plan, const Tensor& matrix, std::string_view mode) {
  decline_if(matrix.numel() == 0, "the matrix is empty");
  int number = mode == "reduced" ? 0 : mode == "complete" ? 1 : 2;
  plan.call(LinalgQr, {matrix, number, plan.out(), plan.out(1)});
}

// CANN gives V where torch gives its transpose.
void svd(Plan& plan, const Tensor& matrix, bool full_matrices, bool with_vectors) {
  decline_if(matrix.numel() == 0, "the matrix is empty");
  if (!with_vectors && cann_release() < Release{9, 0}) {
    // It writes the vectors whether or not they are wanted.
    Dims u = matrix.sizes, v = matrix.transposed().sizes;
    u[-1] = v[-1] = plan.out(1).sizes[-1];
    return plan.call(Svd, {matrix, false, true, plan.out(1), plan.scratch(matrix.dtype, u),
                           plan.scratch(matrix.dtype, v)});
  }
  Tensor v = with_vectors ? plan.out(2).transposed() : plan.out(2);
  plan.call(Svd, {matrix, full_matrices, with_vectors, plan.out(1), plan.out(), v});
}

// Neither of CANN's flags is torch's. Its transpose also conjugates. Its unit diagonal is for
// float32 only, and keeps a NaN that torch never reads.
void solve(Plan& plan, Tensor a, const Tensor& b, const Tensor& x, bool upper, bool transpose,
           bool unit) {
  if (transpose) a = a.transposed();
  if (unit) {
    const Tensor given = std::exchange(a, plan.scratch_like(a));
    plan.copy(a, given);
    Tensor diagonal = a.selected(a.rank() - 1, 0);
    diagonal.strides[-1] = a.sizes[-1] + 1;
    plan.fill(diagonal, 1);
  }
  Dims sizes = x.sizes;
  sizes[-1] = sizes[-2];
  plan.call(TriangularSolve,
            {b, a, upper != transpose, false, false, x, plan.scratch(x.dtype, sizes)});
}

void triangular_solve(Plan& plan, const Tensor& b, const Tensor& a, bool upper, bool transpose,
                      bool unit) {
  if (plan.out().numel() != 0) solve(plan, a, b, plan.out(), upper, transpose, unit);
  plan.copy(plan.out(1), a);
}

// X A = B is the transpose of A' X' = B'.
void solve_triangular(Plan& plan, Tensor a, Tensor b, bool upper, bool left, bool unit) {
  Tensor x = plan.out();
  if (!left) {
    b = b.transposed();
    x = x.transposed();
  }
  solve(plan, a, b, x, upper, !left, unit);
}

void distances(Plan& plan, const Tensor& first, Value second, double order) {
  constexpr int kOnlyMode = 2;
  if (first.numel() == 0) return plan.fill(plan.out(), 0);
  plan.call_listed(plan.kernel.aclnn, {first, second, order, kOnlyMode, plan.out()});
}

const Kernels kernels{
    {"aten::mm", "self mat2", kStrided | DH_TAKES_FORMATS, mm, Mm},
    {"aten::bmm", "self mat2", kStrided, product, BatchMatMul},
    {"aten::dot", "self tensor", kStrided, product, Dot},
    {"aten::vdot", "self other", kStrided, product, Dot},
    {"aten::addmm", "self mat1 mat2 beta alpha", kStrided | DH_TAKES_FORMATS, addmm,
     adding("Addmm", 2), Mm},
    {"aten::baddbmm", "self batch1 batch2 beta alpha", kStrided, add_product, Baddbmm, BatchMatMul},
    {"aten::addbmm", "self batch1 batch2 beta alpha", kStrided, add_product, adding("Addbmm", 2)},
    {"aten::addmv", "self mat vec beta alpha", kStrided, add_product, Addmv, Mv},
    {"aten::linalg_cross", "self other dim", kStrided,
     aclnn<In, In, Int, Out>("LinalgCross", kNumbers | kComplex)},

    {"npu::_inverse", "matrix", kOwnOutputs, inverse},
    {"npu::_log_determinant", "matrix", kOwnOutputs, log_determinant},
    {"aten::linalg_qr", "A mode", kStrided, qr},
    {"aten::_linalg_svd", "A full_matrices compute_uv driver", kStrided, svd},
    {"aten::triangular_solve", "self A upper transpose unitriangular", kStrided, triangular_solve},
    {"aten::linalg_solve_triangular", "self B upper left unitriangular", kStrided,
     solve_triangular},
    {"aten::_cdist_forward", "x1 x2 p compute_mode", kStrided, distances,
     aclnn<In, In, Float, Int, Out>("Cdist", kCoreFloats)},
    {"aten::_pdist_forward", "self p", kStrided, aclnn<In, Float, Out>("Pdist", kF16 | kF32, 2)},
};

}  // namespace

void packed_product(Plan& plan, const Tensor& left, const Tensor& right, const Tensor& bias,
                    const Tensor& out) {
  require_nz_weight(left, right);
  if (!bias) return plan.call(MmNz, {left, right, out});
  plan.call(AddmmNz, {plan.as(left.dtype, bias), left, right, 1, 1, out});
}

}  // namespace npu
