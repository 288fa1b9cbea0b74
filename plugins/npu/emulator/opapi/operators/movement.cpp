// Filling, copying, joining and padding.
#include <ATen/ops/_chunk_cat.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/channel_shuffle.h>
#include <ATen/ops/col2im.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/im2col.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/logspace.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/reflection_pad1d.h>
#include <ATen/ops/reflection_pad1d_backward.h>
#include <ATen/ops/reflection_pad2d.h>
#include <ATen/ops/reflection_pad2d_backward.h>
#include <ATen/ops/reflection_pad3d.h>
#include <ATen/ops/reflection_pad3d_backward.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/replication_pad1d.h>
#include <ATen/ops/replication_pad1d_backward.h>
#include <ATen/ops/replication_pad2d.h>
#include <ATen/ops/replication_pad2d_backward.h>
#include <ATen/ops/replication_pad3d.h>
#include <ATen/ops/replication_pad3d_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/unfold_backward.h>
#include <ATen/ops/where.h>

#include <cfloat>

#include "opapi/operators/common.h"
#include "runtime/pages.h"

namespace emulator {
namespace {

// The output's length settles what rounding leaves open: whether the end belongs to the range.
Tensor steps(Scalar start, Scalar end, Scalar step, In out) {
  const double length = (end.toDouble() - start.toDouble()) / step.toDouble();
  require(out.dim() == 1 && std::abs(out.numel() - length) < 1.001 + length * 1e-6, kRefused,
          "the output's length does not suit the range");
  if (out.scalar_type() == at::kLong) {
    Tensor result = out.is_contiguous() ? out : out.new_empty(out.sizes());
    at::arange_out(result, out.numel());
    return step.equal(1) && start.equal(0) ? result
                                           : result.mul_(step.toLong()).add_(start.toLong());
  }
  const bool whole = start.isIntegral(true) && step.isIntegral(true);
  return at::arange(out.numel(), whole ? at::kLong : at::kDouble)
      .mul_(step)
      .add_(start)
      .to(out.dtype());
}

// For an output of integers, phase one looks at the numbers without their fractions.
void stepsTowardsEnd(const Call& call) {
  const auto number = [&](size_t index) {
    const double value = std::visit([](auto given) { return double(std::real(given)); },
                                    call.arguments[index].numbers[0].value());
    return only(call.tensors[0].dtype) & INDEX ? std::trunc(value) : value;
  };
  const double span = number(1) - number(0), step = number(2);
  require(step > 0 ? span >= 0 : step < 0 && span <= 0, kRefused,
          "the step does not lead to the end");
}

// CANN reads a complex number as 0 for a real dtype, and a tiny number or NaN as false.
at::Scalar fillerFor(In x, Scalar value) {
  if (value.isComplex() && !x.is_complex()) return 0;
  if (value.isFloatingPoint() && x.scalar_type() == at::kBool) {
    return std::abs(value.toDouble()) >= DBL_EPSILON;
  }
  return value;
}

void joinsOneFormat(const Call& call) {
  for (const Layout& part : call.tensors) {
    require(part.format == call.tensors.back().format || part.shape == Shape{0} ||
                call.tensors.back().numel() == 0,
            kRefused, "the formats differ");
  }
}

void narrowPaddingIfBfloat16(const Call& call) {
  const auto& sides = call.arguments[2].integers;
  require(sides.size() == 4, kRefused, "the padding must have 4 numbers");
  const auto [least, most] = std::ranges::minmax(sides);
  require(call.tensors[0].dtype != kBFloat16 ||
              (least >= 0 && (most <= 7 || (sides[2] == 0 && sides[3] == 0))),
          kRefused, "bfloat16 takes a padding of 0 to 7");
}

// For operators that cast nothing.
constexpr Limits inOneDtype(Limits limits) { return limits.check(agree::leadingInDtype<3>); }

constexpr Limits padsImages(Dtypes dtypes, int axes) {
  return inOneDtype(takes({dtypes})).rank(axes + 1, axes + 2);
}

template <Tensor (*pad)(In, Ints)>
Tensor padded(In x, Ints padding, Out) {
  return pad(x, padding);
}

template <Tensor (*gradient)(In, In, Ints)>
Tensor padGradient(In grad, In x, Ints padding, Out) {
  return gradient(grad, x, padding);
}

Tensor circular(In x, Ints padding) { return at::pad(x, padding, "circular"); }

}  // namespace

ACLNN(InplaceCopy, pointwise({STANDARD | WIDE_UINTS}), [](InOut x, In source) { x.copy_(source); });
ACLNN(Cast, moves({STANDARD | WIDE_UINTS}).check(sameShape), [](In x, Dtype dtype, Out out) {
  require(dtype == out.scalar_type(), kRefused, "the output does not have the dtype asked for");
  out.copy_(x);
});
ACLNN(InplaceZero, moves({STANDARD | U16}).aiCpu(I16 | U16 | F64 | COMPLEX), [](InOut x) {
  if (!x.is_contiguous() || !zeroLazily(x.data_ptr(), x.nbytes())) x.zero_();
});
ACLNN(InplaceOne, moves({REALS | U16 | BOOL}), [](InOut x) { x.fill_(1); });
ACLNN(InplaceFillScalar,
      moves({STANDARD | WIDE_UINTS})
          .since(kCann91, WIDE_UINTS)
          .check(promotesWithNumber)
          .aiCpu(U8 | I16 | F64 | COMPLEX),
      [](InOut x, Scalar value) { x.fill_(wrap(fillerFor(x, value)).to(x.dtype())); });
ACLNN(InplaceFillTensor, moves({FLOATS | INTS | WIDE_UINTS | BOOL}),
      [](InOut x, In value) { x.fill_(value.reshape({}).to(x.dtype())); });
ACLNN(InplaceFillDiagonal, moves({REALS | BOOL | C64}).rank(0, 2),
      [](InOut x, Scalar value, bool wraps) {
        return x.contiguous().fill_diagonal_(value, wraps);
      });
ACLNN(Arange, moves({FLOATS | INDEX | F64}).check(stepsTowardsEnd),
      [](Scalar start, Scalar end, Scalar step, Out out) { return steps(start, end, step, out); });
ACLNN(Range, moves({FLOATS | INDEX | F64}).check(stepsTowardsEnd),
      [](Scalar start, Scalar end, Scalar step, Out out) { return steps(start, end, step, out); });
ACLNN(Linspace, takes({FLOATS | BYTES | F64 | I16 | I32}),
      [](Scalar start, Scalar end, int64_t count, Out out) {
        return at::linspace(start, end, count, out.options());
      });
ACLNN(LogSpace, takes({FLOATS}).since(kCann90),
      [](Scalar start, Scalar end, int64_t count, double base, Out out) {
        return at::logspace(start, end, count, base, out.options());
      });
ACLNN(Eye, moves({FLOATS | INTS | BOOL}).rank(0, 2), [](int64_t rows, int64_t columns, Out out) {
  require(out.sizes() == Ints{rows, columns}, kRefused, "an output has shape ", out.sizes().vec(),
          ", not ", Shape{rows, columns});
  out.zero_().diagonal().fill_(1);
});
ACLNN(OneHot, moves({INDEX, INDEX | F32 | F16}).rank(0, 7),
      [](In x, int32_t classes, In on, In off, int64_t axis, Out) {
        const Tensor hot = x.unsqueeze(-1) == at::arange(classes, at::kLong);
        return at::where(hot, on.reshape({}), off.reshape({})).movedim(-1, axis);
      });

ACLNN(Cat, moves({REALS | BOOL | C64}).check(joinsOneFormat),
      [](List parts, int64_t dim, Out out) { at::cat_out(out, parts, dim); });
ACLNN(Stack, moves({STANDARD | WIDE_UINTS}).rank(0, 7),
      [](List parts, int64_t dim, Out) { return at::stack(parts, dim); });
ACLNN(ChunkCat, moves({FLOATS}).since(kCann90), [](List parts, int64_t dim, int64_t chunks, Out) {
  return at::_chunk_cat(parts, dim, chunks);
});
ACLNN(SplitWithSize, moves({STANDARD | WIDE_UINTS}),
      [](In x, Ints sizes, int64_t dim, OutList) { return x.split_with_sizes(sizes, dim); });
ACLNN(Flip, inOneDtype(moves({STANDARD})).check(sameShape),
      [](In x, Ints dims, Out) { return x.flip(dims); });
ACLNN(Roll, inOneDtype(moves({FLOATS | INTS | U32 | BOOL})).since(kCann91, I16).check(sameShape),
      [](In x, Ints shifts, Ints dims, Out) { return x.roll(shifts, dims); });
ACLNN_TWINS(Tril, inOneDtype(moves({REALS | WIDE_UINTS | BOOL})).rank(2, 8).check(sameShape),
            [](In x, int64_t diagonal, Out) { return x.tril(diagonal); });
ACLNN_TWINS(Triu, inOneDtype(moves({REALS | WIDE_UINTS | BOOL})).check(sameShape),
            [](In x, int64_t diagonal, Out) { return x.triu(diagonal); });
ACLNN(Diag, moves({REALS | BOOL | C64}).rank(0, 2),
      [](In x, int64_t diagonal, Out) { return x.diag(diagonal); });
ACLNN(ChannelShuffle, moves({INTS | COMPLEX | F32 | F16 | F64 | BOOL, STANDARD}).rank(0, 7),
      [](In x, int64_t groups, Out) { return at::channel_shuffle(x, groups); });
ACLNN(Repeat, inOneDtype(moves({STANDARD | WIDE_UINTS})),
      [](In x, Ints repeats, Out) { return x.repeat(repeats); });
ACLNN(RepeatInterleave, moves({FLOATS | INTS | BOOL, INDEX, FLOATS | INTS | BOOL}),
      [](In x, In repeats, int64_t, Out) { return x.repeat_interleave(repeats); });
ACLNN(RepeatInterleaveWithDim, moves({FLOATS | INTS | BOOL, INDEX, FLOATS | INTS | BOOL}),
      [](In x, In repeats, int64_t dim, int64_t, Out) {
        return x.repeat_interleave(repeats, dim);
      });
ACLNN(RepeatInterleaveInt, moves({FLOATS | INTS | BOOL}),
      [](In x, int64_t repeats, int64_t, Out) { return x.repeat_interleave(repeats); });
ACLNN(RepeatInterleaveIntWithDim, moves({FLOATS | INTS | BOOL}),
      [](In x, int64_t repeats, int64_t dim, int64_t, Out) {
        return x.repeat_interleave(repeats, dim);
      });
ACLNN(RepeatInterleaveTensor, inOneDtype(moves({INDEX})).rank(0, 1),
      [](In repeats, int64_t, Out) { return at::repeat_interleave(repeats); });
ACLNN(UnfoldGrad, takes({FLOATS}).generated(kCann85),
      [](In grad, Ints shape, int64_t dim, int64_t size, int64_t step, Out) {
        return at::unfold_backward(grad, shape, dim, size, step);
      });
ACLNN(Im2col, moves({FLOATS}).rank(3, 4),
      [](In x, Ints kernel, Ints dilation, Ints padding, Ints stride, Out) {
        return at::im2col(x, kernel, dilation, padding, stride);
      });
ACLNN(Im2colBackward, takes({FLOATS}).rank(2, 3),
      [](In grad, Ints size, Ints kernel, Ints dilation, Ints padding, Ints stride, Out) {
        return at::col2im(grad, size, kernel, dilation, padding, stride);
      });

ACLNN(ConstantPadNd, inOneDtype(moves({STANDARD | WIDE_UINTS})).aiCpu(~(FLOATS | I8 | I32 | BOOL)),
      [](In x, Ints padding, Scalar value, Out) {
        return at::constant_pad_nd(x, padding, fillerFor(x, value));
      });
ACLNN(CircularPad2d, takes({FLOATS | I8 | I32}).rank(0, 4), padded<circular>);
ACLNN(CircularPad3d, takes({FLOATS | I8 | I32}).rank(0, 5), padded<circular>);
ACLNN(ReflectionPad1d, padsImages(STANDARD, 1).aiCpu(BYTES | BOOL | F64 | COMPLEX),
      padded<at::reflection_pad1d>);
ACLNN(ReflectionPad1dBackward, padsImages(FLOATS | COMPLEX | F64, 1),
      padGradient<at::reflection_pad1d_backward>);
ACLNN(ReflectionPad2d, padsImages(STANDARD, 2).aiCpu(BYTES | BOOL | F64 | COMPLEX),
      padded<at::reflection_pad2d>);
ACLNN(ReflectionPad2dBackward, padsImages(FLOATS | COMPLEX | F64, 2).check(narrowPaddingIfBfloat16),
      padGradient<at::reflection_pad2d_backward>);
ACLNN(ReflectionPad3d, padsImages(STANDARD, 3).aiCpu(BYTES | BOOL | F64 | COMPLEX),
      padded<at::reflection_pad3d>);
ACLNN(ReflectionPad3dBackward, padsImages(FLOATS | COMPLEX | F64, 3),
      padGradient<at::reflection_pad3d_backward>);
ACLNN(ReplicationPad1d, padsImages(REALS | COMPLEX, 1).aiCpu(~FLOATS),
      padded<at::replication_pad1d>);
ACLNN(ReplicationPad1dBackward, padsImages(FLOATS | COMPLEX | F64, 1),
      padGradient<at::replication_pad1d_backward>);
ACLNN(ReplicationPad2d, padsImages(REALS | COMPLEX, 2).aiCpu(~FLOATS),
      padded<at::replication_pad2d>);
ACLNN(ReplicationPad2dBackward,
      padsImages(FLOATS | COMPLEX | F64, 2).check(narrowPaddingIfBfloat16),
      padGradient<at::replication_pad2d_backward>);
ACLNN(ReplicationPad3d, padsImages(REALS | COMPLEX, 3).aiCpu(~FLOATS),
      padded<at::replication_pad3d>);
ACLNN(ReplicationPad3dBackward, padsImages(FLOATS | COMPLEX | F64, 3),
      padGradient<at::replication_pad3d_backward>);

// The legacy interface has put the sizes and strides among its inputs into these two views.
LEGACY(ViewCopy, "", moves({ANY}).check(sameShape), [](In from, Out) { return from; });

}  // namespace emulator
