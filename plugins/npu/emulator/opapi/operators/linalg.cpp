// Matrix products, convolutions and decompositions.
#include <ATen/ops/_cdist_backward.h>
#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/conv_tbc.h>
#include <ATen/ops/conv_tbc_backward.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_cross.h>
#include <ATen/ops/linalg_inv_ex.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/pdist.h>

#include "opapi/kernel.h"

namespace emulator {
namespace {

constexpr Limits product(std::initializer_list<Dtypes> sets) {
  return takes(sets).check(multiplies);
}

template <size_t weight>
void weightIsNz(const Call& call) {
  require(call.tensor(weight).format == kFractalNZ, kRefused, "the weight must be in FRACTAL_NZ");
}

Tensor matmul(In a, In b, Out, Cube) { return a.matmul(b); }
void mm(In a, In b, Out out, Cube) { at::mm_out(out, a, b); }
void addmm(In x, In a, In b, Scalar beta, Scalar alpha, Out out, Cube) {
  at::addmm_out(out, x, a, b, beta, alpha);
}

// A convolution's padding has one number for each axis, or one for each side.
Shape symmetric(Ints padding, In input) {
  if (int64_t(padding.size()) != 2 * (input.dim() - 2)) return padding.vec();
  Shape each;
  for (size_t i = 0; i < padding.size(); i += 2) {
    require(padding[i] == padding[i + 1], kUnsupported, "uneven padding is not emulated");
    each.push_back(padding[i]);
  }
  return each;
}

Tensor orEmpty(In result, In out) { return out.numel() ? result : Tensor(); }

}  // namespace

ACLNN(Matmul, product({FLOATS}).rank(0, 6), matmul);
ACLNN(Mm, product({FLOATS}).rank(0, 2), mm);
ACLNN(BatchMatMul, product({FLOATS}).rank(0, 3), matmul);
ACLNN(Mv, product({FLOATS}).rank(0, 2), matmul);
ACLNN(Dot, product({FLOATS | BYTES | I32}).rank(0, 1), [](In a, In b, Out) { return a.dot(b); });
ACLNN_TWINS(Addmm, takes({FLOATS}).rank(0, 2), addmm);
ACLNN(MatmulWeightNz, takes({FLOATS}).rank(0, 2).packed({1}).check(weightIsNz<1>), matmul);
ACLNN(BatchMatMulWeightNz, takes({F16 | BF16}).rank(0, 3).packed({1}).check(weightIsNz<1>), matmul);
ACLNN(AddmmWeightNz,
      takes({FLOATS, F16 | BF16, F16 | BF16, FLOATS}).rank(0, 2).packed({2}).check(weightIsNz<2>),
      addmm);
ACLNN_TWINS(Baddbmm, takes({FLOATS}).rank(0, 3),
            [](In x, In a, In b, Scalar beta, Scalar alpha, Out, Cube) {
              return x.baddbmm(a, b, beta, alpha);
            });
ACLNN_TWINS(Addbmm, takes({FLOATS}).rank(0, 2),
            [](In x, In a, In b, Scalar beta, Scalar alpha, Out, Cube) {
              return x.addbmm(a, b, beta, alpha);
            });
// Alpha comes before beta here.
ACLNN(Addmv, takes({REALS | BOOL, REALS | BOOL, REALS | BOOL, REALS}).rank(0, 1),
      [](In x, In a, In b, Scalar alpha, Scalar beta, Out, Cube) {
        return x.addmv(a, b, beta, alpha);
      });
ACLNN_TWINS(Addr, takes({REALS | BOOL}),
            [](In x, In a, In b, OptScalar beta, OptScalar alpha, Out) {
              return x.addr(a, b, beta.value_or(1), alpha.value_or(1));
            });
ACLNN(Ger, takes({INTS | COMPLEX | F32 | F16 | F64 | BOOL}).rank(0, 1),
      [](In a, In b, Out) { return a.outer(b); });
ACLNN(LinalgCross, takes({REALS | COMPLEX}),
      [](In a, In b, int64_t dim, Out) { return at::linalg_cross(a, b, dim); });

ACLNN(Convolution, takes({FLOATS}).rank(3, 5).check(namedFormat),
      [](In x, In weight, Opt bias, Ints stride, Ints padding, Ints dilation, bool transposed,
         OptInts output_padding, int64_t groups, Out, Cube) {
        return at::convolution(x, weight, bias, stride, symmetric(padding, x), dilation, transposed,
                               transposed ? Ints(output_padding) : Ints(Shape{0}), groups);
      });
ACLNN(ConvolutionBackward, takes({FLOATS}).dense({3, 4, 5}).rank(3, 5).check(namedFormat),
      [](In grad, In x, In weight, OptInts, Ints stride, Ints padding, Ints dilation,
         bool transposed, OptInts output_padding, int32_t groups, Flags<3> mask, Cube, OptOut,
         OptOut, OptOut) {
        const Shape bias{grad.size(1)};
        return at::convolution_backward(
            grad, x, weight, bias, stride, symmetric(padding, x), dilation, transposed,
            transposed ? Ints(output_padding) : Ints(Shape{0}), groups, mask);
      });
ACLNN(ConvDepthwise2d, takes({FLOATS}).rank(0, 4).check(namedFormat),
      [](In x, In weight, Ints, Opt bias, Ints stride, Ints padding, Ints dilation, Out, Cube) {
        return at::convolution(x, weight, bias, stride, symmetric(padding, x), dilation, false, {0},
                               x.size(1));
      });
ACLNN(ConvTbc, takes({FLOATS}).rank(0, 3),
      [](In x, In weight, In bias, int64_t padding, Out, Cube) {
        return at::conv_tbc(x, weight, bias, padding);
      });
ACLNN(ConvTbcBackward, takes({FLOATS}).rank(0, 3).dense({4, 5, 6}),
      [](In grad, In x, In weight, In bias, int64_t padding, Cube, Out, Out, Out) {
        return at::conv_tbc_backward(grad, x, weight, bias, padding);
      });

ACLNN(Inverse, takes({F32 | F16}).check(sameShape),
      [](In x, Out) { return std::get<0>(at::linalg_inv_ex(x)); });
ACLNN(LinalgCholesky, takes({F32 | BF16}).check(sameShape),
      [](In x, bool upper, Out) { return std::get<0>(at::linalg_cholesky_ex(x, upper)); });
ACLNN(Slogdet, takes({COMPLEX | F32 | F64}), [](In x, Out, Out) { return x.slogdet(); });
ACLNN(Logdet, takes({COMPLEX | F32 | F64}), [](In x, Out) { return x.logdet(); });
ACLNN(LinalgQr, takes({COMPLEX | F32 | F16 | F64}), [](In x, int64_t mode, Out out, Out) {
  const auto [q, r] = at::linalg_qr(x, std::array{"reduced", "complete", "r"}.at(mode));
  return std::tuple(orEmpty(q, out), r);
});
// It gives V, not its conjugate transpose.
ACLNN(Svd, takes({COMPLEX | F32 | F64}), [](In x, bool full, bool vectors, Out, Out, Out) {
  const auto [u, s, vh] = at::linalg_svd(x, full);
  return vectors ? std::tuple(s, u, vh.mH()) : std::tuple(s, Tensor(), Tensor());
});
ACLNN(TriangularSolve, takes({COMPLEX | F32 | F64}),
      [](In b, In a, bool upper, bool transpose, bool unit, Out, Out) {
        return b.triangular_solve(a, upper, transpose, unit);
      });
ACLNN(Cdist, takes({FLOATS}).since(kCann90),
      [](In a, In b, float p, int64_t, Out) { return at::_cdist_forward(a, b, p, 2); });
ACLNN(CdistBackward, takes({FLOATS}).rank(0, 7).since(kCann90),
      [](In grad, In a, In b, In distances, float p, Out) {
        return at::_cdist_backward(grad.contiguous(), a, b, p, distances.contiguous());
      });
ACLNN(Pdist, takes({F32 | F16}).rank(0, 2), [](In x, float p, Out) { return at::pdist(x, p); });

}  // namespace emulator
