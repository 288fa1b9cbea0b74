// Matrix products and factorizations.
#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kSolvable = kF32 | kF64 | kComplex;

const auto Mm = aclnn<In, In, Out, MatmulMath>("Mm", kCoreFloats, 2);
const auto BatchMatMul = aclnn<In, In, Out, MatmulMath>("BatchMatMul", kCoreFloats, 3);
const auto MmNz = aclnn<In, In, Out, MatmulMath>("MatmulWeightNz", kCoreFloats, 2);
const auto AddmmNz =
    aclnn<In, In, In, Scalar, Scalar, Out, MatmulMath>("AddmmWeightNz", kF16 | kBf16, 2);
const auto Mv = aclnn<In, In, Out, MatmulMath>("Mv", kCoreFloats, 2);
const auto Addmv = aclnn<In, In, In, Scalar, Scalar, Out, MatmulMath>("Addmv", kNumbers, 1);
const auto Dot = aclnn<In, In, Out>("Dot", kCoreFloats | kI8 | kU8 | kI32, 1);
const auto LinalgQr = aclnn<In, Int, Out, Out>("LinalgQr", kSolvable);
const auto Svd = aclnn<In, Flag, Flag, AuxOut, Out, Out>("Svd", kF32 | kF64);
const auto TriangularSolve =
    aclnn<In, In, Flag, Flag, Flag, Out, Out>("TriangularSolve", kSolvable);

void product(Plan& plan, const Tensor& left) {
  left.numel() == 0 ? plan.fill(plan.out(), 0) : in_schema_order(plan);
}

// beta * self + alpha * (left @ right). With a beta of 0, torch ignores even a NaN in self.
void add_product(Plan& plan, const Tensor& self, const Tensor& left, Value right, Value beta,
                 Value alpha) {
  Tensor out = plan.out();
  if (left.numel() == 0) {
    if (beta.equals(0)) return plan.fill(out, 0);
    return plan.call(Muls, {self.expanded(out.sizes), beta, out});
  }
  if (beta.equals(0) && plan.kernel.alternative && out.is(kCoreFloats)) {
    plan.call_listed(plan.kernel.alternative, {left, right, out});
    if (!alpha.equals(1)) plan.call(Muls, {out, alpha, out});
    return;
  }
  Tensor addend = beta.equals(0) ? plan.full(out.dtype, out.sizes, 0) : self;
  if (plan.kernel.aclnn == Addmv) {
    return plan.call(Addmv, {addend.expanded(out.sizes), left, right, alpha, beta, out});
  }
  plan.call_listed(plan.kernel.aclnn, {addend, left, right, beta, alpha, out});
}

// CANN reads one packed operand: the right one, as a whole matrix in FRACTAL_NZ or its transpose.
void require_nz_weight(const Tensor& left, const Tensor& right) {
  const dh_packing* packing = right.packing;
  decline_if(left.packing || !packing || acl::Format(packing->format) != acl::Format::kFractalNz ||
                 packing->rank != 2 || packing->dtype != right.dtype,
             "only a matrix on the right can be packed, in FRACTAL_NZ");
  const Tensor stored = right.is_contiguous() ? right : right.transposed();
  decline_if(!stored.is_contiguous() || stored.sizes != Dims(std::span(packing->sizes, 2)) ||
                 !right.is(kCoreFloats) || right.sizes[0] < 2 || right.sizes[1] < 2,
             "CANN does not take this view of a packed matrix");
}

void mm(Plan& plan, const Tensor& left, const Tensor& right) {
  if (!left.packing && !right.packing) return product(plan, left);
  require_nz_weight(left, right);
  plan.call(MmNz, {left, right, plan.out()});
}

void addmm(Plan& plan, const Tensor& self, const Tensor& left, const Tensor& right, Value beta,
           Value alpha) {
  if (!self.packing && !left.packing && !right.packing)
    return add_product(plan, self, left, plan.argument(2), beta, alpha);
  require_nz_weight(left, right);
  Tensor out = plan.out();
  decline_if(self.packing, "the addend is packed");
  const bool is_bias = self.rank() && self.numel() == out.sizes[1] && self.sizes[-1] != 1;
  if (is_bias && !beta.equals(0) && out.is(AddmmNz->dtypes))
    return plan.call(AddmmNz, {self, left, right, beta, alpha, out});
  decline_if(!out.is(kF32) && !beta.equals(0), "half precision would be rounded twice");
  plan.call(MmNz, {left, right, out});
  if (!alpha.equals(1)) plan.call(Muls, {out, alpha, out});
  if (!beta.equals(0)) plan.call(Add, {out, self, beta, out});
}

const Operator* adding(const char* name, int max_rank) {
  return aclnn<In, In, In, Scalar, Scalar, Out, MatmulMath>(name, kCoreFloats, max_rank);
}

void qr(Plan& plan, const Tensor& matrix, std::string_view mode) {
  decline_if(matrix.numel() == 0, "the matrix is empty");
  int number = mode == "reduced" ? 0 : mode == "complete" ? 1 : 2;
  plan.call(LinalgQr, {matrix, number, plan.out(), plan.out(1)});
}

// CANN gives V where torch gives its transpose.
void svd(Plan& plan, const Tensor& matrix, bool full_matrices, bool with_vectors) {
  decline_if(matrix.numel() == 0, "the matrix is empty");
  Tensor v = with_vectors ? plan.out(2).transposed() : plan.out(2);
  plan.call(Svd, {matrix, full_matrices, with_vectors, plan.out(1), plan.out(), v});
}

void triangular_solve(Plan& plan, const Tensor& b, const Tensor& a, bool upper, bool transpose,
                      bool unit) {
  Tensor x = plan.out(), coefficients = plan.out(1);
  if (x.numel() != 0) {
    plan.call(TriangularSolve, {b, a, upper, transpose, unit, x, plan.scratch_like(coefficients)});
  }
  plan.copy(coefficients, a);
}

// X A = B is the transpose of A' X' = B'.
void solve_triangular(Plan& plan, Tensor a, Tensor b, bool upper, bool left, bool unit) {
  Tensor x = plan.out();
  if (!left) {
    b = b.transposed();
    x = x.transposed();
  }
  Dims sizes = x.sizes;
  sizes[-1] = sizes[-2];
  plan.call(TriangularSolve, {b, a, upper, !left, unit, x, plan.scratch(x.dtype, sizes)});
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
    {"aten::baddbmm", "self batch1 batch2 beta alpha", kStrided, add_product, adding("Baddbmm", 3),
     BatchMatMul},
    {"aten::addbmm", "self batch1 batch2 beta alpha", kStrided, add_product, adding("Addbmm", 2)},
    {"aten::addmv", "self mat vec beta alpha", kStrided, add_product, Addmv, Mv},
    {"aten::linalg_cross", "self other dim", kStrided,
     aclnn<In, In, Int, Out>("LinalgCross", kNumbers | kComplex)},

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
}  // namespace npu
