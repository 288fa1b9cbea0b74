// Activations, softmax and their gradients.
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/_prelu_kernel.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/celu.h>
#include <ATen/ops/clamp_min.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/elu_backward.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/glu.h>
#include <ATen/ops/glu_backward.h>
#include <ATen/ops/hardshrink_backward.h>
#include <ATen/ops/hardsigmoid.h>
#include <ATen/ops/hardsigmoid_backward.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/hardtanh_backward.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/mish_backward.h>
#include <ATen/ops/selu.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/softplus_backward.h>
#include <ATen/ops/softshrink.h>
#include <ATen/ops/softshrink_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/threshold.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/where.h>

#include <cfloat>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

constexpr double kSeluAlpha = 1.6732632423543772, kSeluScale = 1.0507009873554805;
constexpr double kFastGeluSlope = 1.702;

Tensor swishGradient(In grad, In x, Scalar beta) { return at::silu_backward(grad, x * beta); }

// A negative lambda counts as 0.
double hardshrinkLimit(Scalar lambda) { return std::max(lambda.toDouble(), 0.0); }

double realArgument(const Call& call, size_t argument) {
  return std::visit([](auto number) -> double { return std::real(number); },
                    call.arguments[argument].numbers[0].value());
}

// Inputs of two dtypes are promoted, and the result is not cast.
void givesPromotedGradient(const Call& call) {
  const DataType grad = call.tensors[0].dtype;
  agree::withDtype(call.tensors[2], grad == call.tensors[1].dtype ? grad : kFloat);
}

void namesGeluApproximation(const Call& call) {
  const std::string& name = call.arguments[2].string;
  require(name == "none" || name == "tanh", kRefused, "there is no approximation '", name, "'");
}

template <size_t argument>
void shrinksByNonNegative(const Call& call) {
  require(!(float(realArgument(call, argument)) < 0), kRefused, "lambda is negative");
}

// With a negative slope, the result does not tell on which side of 0 the input was.
template <size_t slope, size_t is_result>
void resultTellsSide(const Call& call) {
  require(!(call.arguments[is_result].word.integer && realArgument(call, slope) < 0), kRefused,
          "a negative slope needs the input, not the result");
}

void ordersHardtanhBounds(const Call& call) {
  const DataType low_type = call.arguments[1].numbers[0].dtype;
  require(low_type != kBool && call.arguments[2].numbers[0].dtype != kBool, kRefused,
          "a bound is a bool");
  const double low = realArgument(call, 1), high = realArgument(call, 2);
  require(!(low > high), kRefused, "the lower bound is above the upper");
}

// Phase one hands the kernel the output itself, and then copies that onto its own address.
bool writesGradientDirectly(const Call& call) { return call.tensors.back().contiguous(); }

// The buffer may be anything.
void matchesLogSigmoidInput(const Call& call) {
  Call without_buffer{call.op, {}, {call.tensor(0), call.tensor(1), call.tensor(3)}};
  sameShape(without_buffer);
  agree::allInDtype(without_buffer);
}

int64_t activationAxis(const Layout& input, int64_t dim) {
  const int64_t rank = std::max<int64_t>(input.rank(), 1);
  require(-rank <= dim && dim < rank, kRefused, input.shape, " has no axis ", dim);
  return (dim + rank) % rank;
}

// The axis is the last argument but one.
void hasSoftmaxAxis(const Call& call) {
  const Layout& input = call.tensors[0];
  if (input.numel() > 0) activationAxis(input, call.arguments.end()[-2].word.integer);
}

template <size_t whole, size_t half>
void halvesGluAxis(const Call& call) {
  const Layout& input = call.tensor(whole);
  require(input.rank() > 0, kRefused, "the input has no axis to halve");
  Shape shape = input.shape;
  int64_t& size = shape[activationAxis(input, call.arguments[whole + 1].word.integer)];
  require(size % 2 == 0, kRefused, "an axis of ", size, " has no halves");
  size /= 2;
  require(call.tensor(half).shape == shape, kRefused, call.tensor(half).shape, " is not half of ",
          input.shape);
}

void hasSlopeForEachChannel(const Call& call) {
  const Layout& input = call.tensors[0];
  const int64_t channels = input.rank() > 1 ? input.shape[1] : 1, slopes = call.tensors[1].numel();
  require(slopes == 1 || slopes == channels, kRefused, "there are ", slopes, " slopes for ",
          channels, " channels");
  require(call.tensors[2].shape == input.shape, kRefused, "the output has shape ",
          call.tensors[2].shape, ", not ", input.shape);
}

}  // namespace

ACLNN_TWINS(
    Relu, pointwise({FLOATS | INDEX | I8}).inPlace(FLOATS | INDEX | BYTES).check(agree::allInDtype),
    [](In x, Out out) { at::clamp_min_out(out, x, 0); });
// The threshold is rounded to the input's dtype, where torch's CPU compares 16-bit floats in
// float32.
ACLNN_TWINS(Threshold, pointwise({FLOATS | INTS}), [](In x, Scalar limit, Scalar value, Out) {
  return at::threshold(x, wrap(limit).to(x.scalar_type()).item(), value);
});
// The threshold is a float32, and one within an epsilon of 0 is taken for ReLU's.
ACLNN(ThresholdBackward, pointwise({FLOATS | BYTES | I32}).check(agree::allInDtype),
      [](In grad, In x, Scalar limit, Out out) {
        const float rounded = limit.toDouble();
        at::threshold_backward_out(out, grad, x, std::abs(rounded) <= FLT_EPSILON ? 0 : rounded);
      });
// On a card these two are the tanh approximation, unlike torch's default.
// Not gelu_out, which leaves a destination that has gaps unwritten.
ACLNN(Gelu, elementwise({FLOATS}), [](In x, Out) { return at::gelu(x, "tanh"); });
ACLNN(GeluBackward, elementwise({FLOATS}),
      [](In grad, In x, Out) { return at::gelu_backward(grad, x, "tanh"); });
ACLNN(GeluV2, elementwise({FLOATS}).check(agree::allInDtype),
      [](In x, int64_t mode, Out) { return at::gelu(x, approximation(mode)); });
ACLNN(GeluBackwardV2,
      elementwise({FLOATS}).check(givesPromotedGradient).check(namesGeluApproximation),
      [](In grad, In x, Text mode, Out) { return at::gelu_backward(grad, x, mode); });
ACLNN(FastGelu, alike(FLOATS).check(agree::endsInFormat),
      [](In x, Out) { return x * (x * kFastGeluSlope).sigmoid(); });
ACLNN(FastGeluBackward, alike(FLOATS).check(agree::inFormat<0, 1, 2>),
      [](In grad, In x, Out) { return swishGradient(grad, x, kFastGeluSlope); });
ACLNN(Silu, elementwise({FLOATS}).check(agree::allInDtype),
      [](In x, Out out) { at::silu_out(out, x); });
ACLNN(SiluBackward, alike(FLOATS), [](In grad, In x, Out) { return at::silu_backward(grad, x); });
ACLNN(Swish, elementwise({FLOATS}),
      [](In x, OptScalar beta, Out) { return x * (x * beta.value_or(1)).sigmoid(); });
ACLNN(SwishBackward, elementwise({FLOATS}),
      [](In grad, In x, OptScalar beta, Out) { return swishGradient(grad, x, beta.value_or(1)); });
// npu_silu and its gradient, which names no scale.
LEGACY(Swish, "scale", takes({FLOATS}),
       [](In x, Out, float scale) { return x * (x * scale).sigmoid(); });
LEGACY(SwishGrad, "", takes({FLOATS}),
       [](In grad, In x, In, Out) { return at::silu_backward(grad, x); });
ACLNN_TWINS(Mish, elementwise({FLOATS}).check(agree::allInDtype),
            [](In x, Out) { return at::mish(x); });
ACLNN(MishBackward, elementwise({FLOATS}),
      [](In grad, In x, Out) { return at::mish_backward(grad, x); });
ACLNN(SigmoidBackward, elementwise({FLOATS | COMPLEX | F64}).aiCpu(F64 | COMPLEX),
      [](In grad, In y, Out) { return at::sigmoid_backward(grad, y); });
ACLNN(TanhBackward, elementwise({FLOATS | F64}).check(agree::allInDtype),
      [](In grad, In y, Out) { return at::tanh_backward(grad, y); });
ACLNN_TWINS(Elu, elementwise({FLOATS | F64}),
            [](In x, Scalar alpha, Scalar scale, Scalar input_scale, Out) {
              // Phase one sends these to Threshold.
              if (!std::isfinite(float(alpha.toDouble())) ||
                  !std::isfinite(float(input_scale.toDouble()))) {
                return at::threshold(x, 0, -alpha) * scale;
              }
              return at::elu(x, alpha, scale, input_scale);
            });
ACLNN(EluBackward,
      takes({FLOATS}).check(sameShape).check(agree::leadingInDtype<2>).check(resultTellsSide<1, 4>),
      [](In grad, Scalar alpha, Scalar scale, Scalar input_scale, bool is_result, In x, Out) {
        return at::elu_backward(grad, alpha, scale, input_scale, is_result, x);
      });
ACLNN_TWINS(Celu, elementwise({FLOATS}),
            [](In x, Scalar alpha, Out) { return at::celu(x, alpha); });
ACLNN_TWINS(Selu, elementwise({FLOATS | I8 | I32}), [](In x, Out) { return at::selu(x); });
ACLNN(SeluBackward, elementwise({FLOATS | I8 | I32}), [](In grad, In y, Out) {
  return at::elu_backward(grad, kSeluAlpha, kSeluScale, 1, true, y);
});
ACLNN_TWINS(LeakyRelu, elementwise({FLOATS | F64}),
            [](In x, Scalar slope, Out) { return at::leaky_relu(x, slope); });
// The slope is a float32, also for float64.
ACLNN(LeakyReluBackward, elementwise({FLOATS | F64}).check(resultTellsSide<2, 3>),
      [](In grad, In x, Scalar slope, bool is_result, Out) {
        return at::leaky_relu_backward(grad, x, float(slope.toDouble()), is_result);
      });
ACLNN_TWINS(Hardtanh,
            pointwise({REALS})
                .check(agree::allInDtype)
                .check(ordersHardtanhBounds)
                .aiCpu(F64 | BYTES | I16),
            [](In x, Scalar low, Scalar high, Out) { return at::hardtanh(x, low, high); });
ACLNN(HardtanhBackward, alike(FLOATS).exact().once(writesGradientDirectly),
      [](In grad, In x, Scalar low, Scalar high, Out) {
        return at::hardtanh_backward(grad, x, low, high);
      });
ACLNN_TWINS(Hardsigmoid,
            elementwise({FLOATS | I32}).check(agree::allInDtype).check(agree::endsInFormat),
            [](In x, Out) { return at::hardsigmoid(x); });
ACLNN(HardsigmoidBackward, takes({FLOATS}).check(sameShape),
      [](In grad, In x, Out) { return at::hardsigmoid_backward(grad, x); });
ACLNN_TWINS(Hardswish, elementwise({FLOATS}), [](In x, Out) { return at::hardswish(x); });
// The two differ at -3 and 3, where torch changed its mind in 2.8.
ACLNN(HardswishBackward, elementwise({FLOATS}), [](In grad, In x, Out) {
  return at::where(x.abs() == 3, grad * (x / 3 + 0.5), at::hardswish_backward(grad, x));
});
ACLNN(HardswishBackwardV2, alike(FLOATS),
      [](In grad, In x, Out) { return at::hardswish_backward(grad, x); });
ACLNN(Hardshrink, pointwise({FLOATS}),
      [](In x, Scalar limit, Out) { return x.hardshrink(hardshrinkLimit(limit)); });
ACLNN(HardshrinkBackward, pointwise({FLOATS}), [](In grad, In x, Scalar limit, Out) {
  return at::hardshrink_backward(grad, x, hardshrinkLimit(limit));
});
ACLNN(Softshrink, pointwise({FLOATS}).check(shrinksByNonNegative<1>),
      [](In x, Scalar limit, Out) { return at::softshrink(x, limit); });
ACLNN(SoftshrinkBackward,
      pointwise({FLOATS}).check(givesPromotedGradient).check(shrinksByNonNegative<2>),
      [](In grad, In x, Scalar limit, Out) { return at::softshrink_backward(grad, x, limit); });
ACLNN(Softplus, elementwise({FLOATS}),
      [](In x, Scalar beta, Scalar limit, Out) { return at::softplus(x, beta, limit); });
// It takes float64, but computes in float32.
ACLNN(SoftplusBackward, takes({FLOATS | F64, REALS | BOOL, FLOATS | F64}).check(sameShape),
      [](In grad, In x, Scalar beta, Scalar limit, Out) {
        return at::softplus_backward(grad.to(at::kFloat), x.to(at::kFloat), beta, limit);
      });
ACLNN(LogSigmoid, elementwise({FLOATS}).check(agree::allInDtype),
      [](In x, Out) { return at::log_sigmoid(x); });
// A card leaves the buffer alone.
ACLNN(LogSigmoidForward, takes({FLOATS}),
      [](In x, Out, OptOut) { return std::tuple(at::log_sigmoid(x), Tensor()); });
ACLNN(LogSigmoidBackward, takes({FLOATS}).check(matchesLogSigmoidInput),
      [](In grad, In x, Opt, Out) { return grad * (-x).sigmoid(); });
ACLNN(Glu, takes({FLOATS | F64}).check(halvesGluAxis<0, 2>),
      [](In x, int64_t dim, Out) { return at::glu(x, dim); });
ACLNN(GluBackward, takes({FLOATS | F64}).check(agree::allInDtype).check(halvesGluAxis<1, 0>),
      [](In grad, In x, int64_t dim, Out) { return at::glu_backward(grad, x, dim); });

// The weight is one number, one for each channel, or already shaped to broadcast.
static Tensor slopes(In weight, In x) {
  if (weight.numel() == 1) return weight.reshape({});
  if (weight.dim() != 1) return weight;
  Shape shape(x.dim(), 1);
  shape.at(1) = -1;
  return weight.reshape(shape);
}

ACLNN(Prelu, takes({FLOATS}).check(hasSlopeForEachChannel),
      [](In x, In weight, Out) { return at::_prelu_kernel(x, slopes(weight, x)); });
ACLNN(PreluBackward, takes({FLOATS}), [](In grad, In x, In weight, Out, Out grad_weight) {
  const Tensor slope = slopes(weight, x), each = (grad * x).masked_fill(x > 0, 0);
  return std::tuple(at::where(x > 0, grad, grad * slope),
                    each.sum_to_size(slope.sizes()).reshape_as(grad_weight));
});

ACLNN(Softmax, takes({FLOATS | F64}).check(sameShape).check(hasSoftmaxAxis),
      [](In x, int64_t dim, Out) { return x.softmax(dim); });
ACLNN(LogSoftmax, takes({FLOATS | F64}).check(sameShape).check(hasSoftmaxAxis),
      [](In x, int64_t dim, Out) { return x.log_softmax(dim); });
ACLNN(SoftmaxBackward,
      takes({FLOATS}).check(sameShape).check(agree::leadingInDtype<2>).check(hasSoftmaxAxis),
      [](In grad, In y, int64_t dim, Out) {
        return at::_softmax_backward_data(grad, y, dim, y.scalar_type());
      });
ACLNN(LogSoftmaxBackward,
      takes({FLOATS}).check(sameShape).check(agree::leadingInDtype<2>).check(hasSoftmaxAxis),
      [](In grad, In y, int64_t dim, Out) {
        return at::_log_softmax_backward_data(grad, y, dim, y.scalar_type());
      });

}  // namespace emulator
