// Matrix products and decompositions.
#include <ATen/ops/_cdist_backward.h>
#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_cross.h>
#include <ATen/ops/linalg_inv_ex.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/pdist.h>

#include <cfloat>

#include "opapi/formats.h"
#include "opapi/kernel.h"

namespace emulator {
namespace {

constexpr Limits matrixProduct(std::initializer_list<Dtypes> sets) {
  return takes(sets).check(multiplies);
}

// Products take a block's rows for 32 bytes long. Of the storage, they check only the size.
Shape assumedNzStorage(const Layout& weight) {
  const bool transposed = !weight.contiguous();
  const int64_t rows = weight.shape.end()[transposed ? -1 : -2],
                columns = weight.shape.end()[transposed ? -2 : -1],
                block = 32 / itemSize(weight.dtype);
  Shape storage(weight.shape.begin(), weight.shape.end() - 2);
  storage.insert(storage.end(), {(columns + block - 1) / block, (rows + 15) / 16, 16, block});
  return storage;
}

template <size_t position>
void weightIsNz(const Call& call) {
  const Layout& weight = call.tensor(position);
  require(weight.format == kFractalNZ, kRefused, "the weight must be in FRACTAL_NZ");
  require(weight.rank() >= 2 && weight.dtype == call.tensor(position - 1).dtype, kRefused,
          "the weight must be a matrix of the other operand's dtype");
  require(weight.storage_shape.size() == weight.shape.size() + 2 &&
              product(weight.storage_shape) == product(assumedNzStorage(weight)),
          byTiling(call), "the weight must be stored as ", assumedNzStorage(weight));
  const bool is_vector = weight.shape.back() == 1 || weight.shape.end()[-2] == 1;
  require(!is_vector || (settings.cann < kCann91 && call.op->name != Text("aclnnMatmulWeightNz")),
          kRefused, "a packed weight needs two rows and two columns");
}

// Products that add a tensor compare their factors with 0 and 1 as floats, within an epsilon.
bool factorCountsAs(double factor, float value) {
  return std::abs(float(factor) - value) <= FLT_EPSILON;
}

at::Scalar snappedFactor(Scalar factor) {
  for (const int value : {0, 1}) {
    if (factor.isFloatingPoint() && factorCountsAs(factor.toDouble(), value)) return value;
  }
  return factor;
}

// With no product to add, even a beta of 0 multiplies, and so keeps a NaN.
bool skipsProduct(In left, Scalar alpha) {
  return left.numel() == 0 || snappedFactor(alpha).equal(0);
}

// aclnnAddmv multiplies in the dtype of a factor, so a double widens the vector to float64.
bool hasDoubleFactor(const Call& call, bool (*matters)(double)) {
  return std::ranges::any_of(std::span(&call.arguments[3], 2), [&](const Argument& factor) {
    return factor.numbers[0].dtype == kDouble && matters(factor.numbers[0].as<double>());
  });
}

bool scalesInDouble(const Call& call) {
  return hasDoubleFactor(call,
                         [](double x) { return !factorCountsAs(x, 0) && !factorCountsAs(x, 1); });
}

void factorsFitVector(const Call& call) {
  const auto widens = [](double x) { return settings.cann < kCann90 || !factorCountsAs(x, 1); };
  require(only(call.tensor(5).dtype) & (FLOATS | F64) || !hasDoubleFactor(call, widens), kRefused,
          "a real factor needs a real output");
}

Tensor matmul(In a, In b, Out, Cube) { return a.matmul(b); }

// A 16-bit weight is widened some columns at a time. A whole copy, and one of the result, would
// take twice their memory again, and longer than a product with a few rows.
void byColumns(In a, In b, Out out, Cube) {
  constexpr int64_t kBlockElements = 1 << 20, kLeastColumns = 256;
  const Tensor left = a.to(at::kFloat);
  if (b.dim() != 2 || b.scalar_type() == at::kFloat) {
    const bool direct = a.dim() == 2 && b.dim() == 2 && out.scalar_type() == at::kFloat;
    return direct ? void(at::mm_out(out, left, b)) : assign(out, left.matmul(b.to(at::kFloat)));
  }
  const int64_t columns = b.size(1), rows = std::max(b.size(0), out.numel() / columns);
  const int64_t step = std::max(kLeastColumns, kBlockElements / rows);
  for (int64_t at = 0; at < columns; at += step) {
    assign(out.slice(-1, at, at + step), left.matmul(b.slice(1, at, at + step).to(at::kFloat)));
  }
}

void addmm(In x, In a, In b, Scalar beta, Scalar alpha, Out out, Cube) {
  if (skipsProduct(a, alpha)) return assign(out, (x * beta).expand_as(out));
  at::addmm_out(out, x, a, b, snappedFactor(beta), alpha);
}

Tensor orEmpty(In result, In out) { return out.numel() ? result : Tensor(); }

void matricesShareDtype(const Call& call) {
  for (const Layout& tensor : call.tensors) {
    require(tensor.dtype == call.tensors[0].dtype, kRefused, "the dtypes differ");
  }
}

void isSquare(const Call& call) {
  const Layout& x = call.tensor(0);
  require(x.rank() >= 2 && x.shape.back() == x.shape.end()[-2], kRefused,
          "the matrices must be square");
}

void singularVectorsFit(const Call& call) {
  if (!call.arguments[2].word.integer && settings.cann >= kCann90) return;
  Shape u = call.tensor(0).shape, v = u;
  const int64_t m = u.end()[-2], n = u.back();
  const bool full = call.arguments[1].word.integer;
  u.back() = full ? m : std::min(m, n);
  v.back() = full ? n : std::min(m, n);
  v.end()[-2] = n;
  require(call.tensor(4).shape == u && call.tensor(5).shape == v, kRefused,
          "the vectors must have shapes ", u, " and ", v);
}

void unitDiagonalIsFloat(const Call& call) {
  require(!call.arguments[4].word.integer || call.tensor(0).dtype == kFloat ||
              call.tensor(0).numel() == 0,
          kRefused, "a unit diagonal needs float32");
}

// The flag asks for the conjugate transpose. A unit diagonal is made by matrixProduct with 0.
std::tuple<Tensor, Tensor> solveTriangular(In b, In a, bool upper, bool adjoint, bool unit, Out,
                                           Out copy) {
  const Tensor used = (adjoint ? a.conj() : a).resolve_conj().clone();
  if (unit) used.diagonal(0, -2, -1).mul_(0).add_(1);
  return {std::get<0>(b.triangular_solve(used, upper, adjoint)), a.expand_as(copy)};
}

void distanceIsDirect(const Call& call) {
  require(call.arguments[2].word.real != 2 || call.arguments[3].word.integer == 2, kRefused,
          "the Euclidean distance needs mode 2");
}

}  // namespace

ACLNN(Matmul, matrixProduct({FLOATS}).rank(0, 6).exact(), byColumns);
ACLNN(Mm, matrixProduct({FLOATS}).rank(2, 2).exact(), byColumns);
ACLNN(BatchMatMul, matrixProduct({FLOATS}).rank(3, 3), matmul);
ACLNN(Mv, matrixProduct({FLOATS}).since(kCann90, BF16).rank(2, 2).check(matricesShareDtype),
      matmul);
ACLNN(Dot, matrixProduct({FLOATS | BYTES | I32}).rank(1, 1).check(matricesShareDtype),
      [](In a, In b, Out) { return a.dot(b); });
ACLNN_TWINS(Addmm, takes({FLOATS}).rank(0, 2), addmm);
ACLNN(MatmulWeightNz,
      takes({FLOATS}).since(kCann90, F32).rank(2, 2).packed({1}).check(weightIsNz<1>),
      [](In a, RawIn weight, Out, Cube) {
        Layout assumed = weight.layout;
        assumed.storage_shape = assumedNzStorage(assumed);
        return a.mm(unpack({assumed, weight.memory}).to(a.dtype()));
      });
ACLNN(BatchMatMulWeightNz, takes({F16 | BF16}).rank(0, 3).packed({1}).check(weightIsNz<1>), matmul);
ACLNN(AddmmWeightNz,
      takes({FLOATS, F16 | BF16, F16 | BF16, FLOATS}).rank(0, 2).packed({2}).check(weightIsNz<2>),
      addmm);
ACLNN_TWINS(Baddbmm, takes({FLOATS}).rank(0, 3),
            [](In x, In a, In b, Scalar beta, Scalar alpha, Out, Cube) {
              return x.baddbmm(a, b, snappedFactor(beta), alpha);
            });
ACLNN_TWINS(Addbmm, takes({FLOATS}).rank(0, 2),
            [](In x, In a, In b, Scalar beta, Scalar alpha, Out, Cube) {
              return settings.cann < kCann91
                         ? x.addbmm(a, b, snappedFactor(beta), snappedFactor(alpha))
                         : x.addbmm(a, b, beta, alpha);
            });
// Alpha comes before beta here.
ACLNN(Addmv,
      takes({REALS | BOOL, REALS | BOOL, REALS | BOOL, REALS})
          .since(kCann90, BF16)
          .rank(0, 1)
          .check(factorsFitVector)
          .aiCpu(F64 | BYTES | I16)
          .once(scalesInDouble),
      [](In x, In a, In b, Scalar alpha, Scalar beta, Out out, Cube) {
        if (skipsProduct(a, alpha)) return (x * snappedFactor(beta)).expand_as(out);
        return x.addmv(a, b, snappedFactor(beta), snappedFactor(alpha));
      });
ACLNN_TWINS(Addr, takes({REALS | BOOL}),
            [](In x, In a, In b, OptScalar beta, OptScalar alpha, Out) {
              return x.addr(a, b, beta.value_or(1), alpha.value_or(1));
            });
ACLNN(Ger, takes({INTS | COMPLEX | F32 | F16 | F64 | BOOL}).rank(0, 1),
      [](In a, In b, Out) { return a.outer(b); });
ACLNN(LinalgCross, takes({REALS | COMPLEX}).check(matricesShareDtype).aiCpu(F64 | I64 | COMPLEX),
      [](In a, In b, int64_t dim, Out) { return at::linalg_cross(a, b, dim); });

ACLNN(Inverse, takes({F32 | F16}).rank(2, 8).check(sameShape).check(isSquare).once(),
      [](In x, Out) { return std::get<0>(at::linalg_inv_ex(x)); });
ACLNN(LinalgCholesky, takes({F32 | BF16}).check(sameShape),
      [](In x, bool upper, Out) { return std::get<0>(at::linalg_cholesky_ex(x, upper)); });
ACLNN(Slogdet, takes({COMPLEX | F32 | F64}).rank(2, 8).check(isSquare).once(),
      [](In x, Out, Out) { return x.slogdet(); });
ACLNN(Logdet, takes({COMPLEX | F32 | F64}), [](In x, Out) { return x.logdet(); });
ACLNN(LinalgQr, takes({COMPLEX | F32 | F16 | F64}).rank(2, 8).once(),
      [](In x, int64_t mode, Out out, Out) {
        const auto [q, r] = at::linalg_qr(x, std::array{"reduced", "complete", "r"}.at(mode));
        return std::tuple(orEmpty(q, out), r);
      });
// It gives V, not its conjugate transpose.
ACLNN(Svd,
      takes({COMPLEX | F32 | F64})
          .rank(2, 8)
          .check(matricesShareDtype)
          .check(singularVectorsFit)
          .once(),
      [](In x, bool full, bool vectors, Out, Out, Out) {
        const auto [u, s, vh] = at::linalg_svd(x, full);
        return vectors ? std::tuple(s, u, vh.mH()) : std::tuple(s, Tensor(), Tensor());
      });
ACLNN(TriangularSolve,
      takes({COMPLEX | F32 | F64})
          .rank(2, 8)
          .check(matricesShareDtype)
          .check(unitDiagonalIsFloat)
          .once(),
      solveTriangular);
ACLNN(Cdist,
      takes({FLOATS}).since(kCann90).rank(2, 8).check(matricesShareDtype).check(distanceIsDirect),
      [](In a, In b, float p, int64_t, Out) { return at::_cdist_forward(a, b, p, 2); });
ACLNN(CdistBackward, takes({FLOATS}).rank(0, 7).since(kCann90),
      [](In grad, In a, In b, In distances, float p, Out) {
        return at::_cdist_backward(grad.contiguous(), a, b, p, distances.contiguous());
      });
ACLNN(Pdist, takes({F32 | F16}).rank(2, 2).check(matricesShareDtype),
      [](In x, float p, Out) { return at::pdist(x, p); });

// Its inputs come broadcast to [..., rows of a, rows of b, features]. Infinity is -1.
LEGACY(CdistGrad, "p", takes({FLOATS}), [](In grad, In a, In b, In distances, Out, float p) {
  const Tensor apart = a - b, share = apart.abs() / distances;
  const Tensor slope = apart.sign() * (p < 0 ? share == 1 : share.pow(p - 1));
  return (grad * slope.masked_fill((apart == 0) | (distances == 0) | (p == 0), 0)).sum(-2);
});

}  // namespace emulator
