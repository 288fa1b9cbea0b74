// Operators on lists of tensors, and the fused optimizers. Lists that CANN cannot take in one piece
// are declined, and torch loops over them.
#include <algorithm>
#include <cmath>
#include <string>

#include "kernel.h"

namespace npu {
namespace {

// How many distinct tensors one launch can name, over all its lists.
constexpr int kTensorsPerLaunch = 48;

const auto ForeachAddcmul =
    aclnn<InList, InList, InList, Scalar, OutList>("ForeachAddcmulScalarV2", kCoreFloats);
const auto ForeachAddcdiv =
    aclnn<InList, InList, InList, Scalar, OutList>("ForeachAddcdivScalarV2", kCoreFloats);
const auto ApplyAdamW =
    aclnn<Ref, Ref, Ref, Ref, In, Aux, Float, Float, Float, Float, Float, Flag, Flag>(
        "ApplyAdamWV2", kCoreFloats);
const auto FusedSgd =
    aclnn<InList, InList, InList, Aux, Float, Float, Float, Float, Flag, Flag, Flag>("FusedSgd",
                                                                                     kCoreFloats);
const auto ForeachCopy = aclnn<InList, OutList>("ForeachCopy", kCoreFloats).generated();
const auto CheckAndUnscale =
    aclnn<InList, Aux, Aux>("ForeachNonFiniteCheckAndUnscale", kCoreFloats).generated();

using List = std::vector<Tensor>;

// A list whose tensors are dense, and match those of `model` in dtype and shape.
List uniform_list(Value list, Value model) {
  decline_if(list.size() == 0 || list.size() != model.size(), "the lists differ in length");
  dh_dtype dtype = model[0].tensor().dtype;
  List tensors;
  tensors.reserve(list.size());
  for (int index = 0; index < list.size(); ++index) {
    const Tensor& tensor = tensors.emplace_back(list[index].tensor());
    decline_if(tensor.dtype != dtype || tensor.sizes != model[index].tensor().sizes ||
                   tensor.numel() == 0 || !tensor.is_contiguous(),
               "the tensors are not all contiguous, non-empty, and alike in dtype and shape");
  }
  return tensors;
}

template <class Item>
std::span<const Item> piece(const std::vector<Item>& items, size_t first, size_t length) {
  return std::span(items).subspan(first, std::min(length, items.size() - first));
}

// CANN rounds a number to float16 for tensors of that dtype, and torch does not.
dh_value number_for(const Tensor& tensor, Value value) {
  double number = value.real();
  decline_if(tensor.is(kF16) && (number != std::floor(number) || std::abs(number) > 2048),
             "the number may not fit float16");
  return {.kind = DH_REAL, .real = number};
}

Value the_same_number(Value numbers, size_t count) {
  decline_if(size_t(numbers.size()) != count, "the lists differ in length");
  for (int index = 1; index < numbers.size(); ++index) {
    decline_if(!numbers[index].equals(numbers[0].real()), "the numbers differ");
  }
  return numbers[0];
}

// The operator's parameters are lists, then perhaps a number or a list of them, then the outputs.
template <bool kInPlaceCall>
void for_each(Plan& plan, Value self) {
  const Operator& op = *plan.kernel.aclnn;
  std::span parameters = op.prototype.parameters;
  size_t list_count = std::ranges::count(parameters, InList);
  std::vector<List> lists;
  for (size_t index = 0; index < list_count; ++index) {
    lists.push_back(uniform_list(plan.argument(index), self));
  }
  const List& first = lists[0];
  decline_if(!first[0].is(op.dtypes), "CANN has no list operator for this dtype");

  Parameter extra = parameters[list_count];
  std::vector<dh_value> numbers;
  if (extra == Scalar) {
    Value given = plan.argument(list_count);
    numbers = {
        number_for(first[0], given.is_number() ? given : the_same_number(given, first.size()))};
  } else if (extra == Scalars) {
    Value given = plan.argument(list_count);
    decline_if(given.size() != self.size(), "the lists differ in length");
    for (int index = 0; index < given.size(); ++index) {
      numbers.push_back(number_for(first[0], given[index]));
    }
  }

  List outputs = first;
  if (!kInPlaceCall) {
    for (Tensor& output : outputs) output = plan.make_output(output.dtype, output.sizes);
  }
  size_t length = kTensorsPerLaunch / (list_count + !kInPlaceCall);
  for (size_t start = 0; start < first.size(); start += length) {
    std::vector<Arg> arguments;
    for (const List& list : lists) arguments.push_back(piece(list, start, length));
    if (extra == Scalar) arguments.push_back(Value(numbers[0]));
    if (extra == Scalars) arguments.push_back(piece(numbers, start, length));
    arguments.push_back(piece(outputs, start, length));
    plan.call(op, arguments);
  }
}

// Both variants of "aten::_foreach_NAME.OVERLOAD".
Kernels both_variants(std::string name, std::string overload, const char* arguments,
                      const Operator* op) {
  auto op_name = [&](const char* suffix) {
    std::string dot = overload.empty() ? "" : ".";
    return (new std::string("aten::_foreach_" + name + suffix + dot + overload))->c_str();
  };

  return {{op_name(""), arguments, kOwnOutputs, for_each<false>, op},
          {op_name("_"), arguments, kStrided, for_each<true>, op}};
}

template <Parameter... Inputs>
Kernels both_variants(const char* name, const char* overload, const char* arguments,
                      const char* aclnn_name) {
  const auto op = aclnn<Inputs..., OutList>(aclnn_name, kCoreFloats);
  bool hand_written = std::string_view(aclnn_name).ends_with("V2");
  return both_variants(name, overload, arguments, hand_written ? op : op.generated());
}

Kernels unary(const char* name, const char* aclnn_name) {
  return both_variants<InList>(name, "", "self", aclnn_name);
}

void norms(Plan& plan, Value self, double order, Value dtype) {
  List tensors = uniform_list(self, self), outputs;
  decline_if((order != 1 && order != 2) || dtype.integer(tensors[0].dtype) != tensors[0].dtype,
             "CANN's list norm is of order 1 or 2, in the tensors' own dtype");
  for (const Tensor& tensor : tensors) outputs.push_back(plan.make_output(tensor.dtype, {}));
  constexpr size_t kLength = kTensorsPerLaunch / 2;
  for (size_t start = 0; start < tensors.size(); start += kLength) {
    plan.call_listed(plan.kernel.aclnn,
                     {piece(tensors, start, kLength), order, piece(outputs, start, kLength)});
  }
}

void casts(Plan& plan, Value self, Value wanted) {
  const auto dtype = dh_dtype(wanted.integer());
  List tensors = uniform_list(self, self), outputs;
  decline_if(!tensors[0].is(kCoreFloats) || !(only(dtype) & kCoreFloats) ||
                 tensors[0].is(kF32) == (dtype == DH_FLOAT32),
             "CANN casts lists only between float32 and half precision");
  for (const Tensor& tensor : tensors) outputs.push_back(plan.make_output(dtype, tensor.sizes));
  if (cann_release() < Release{9, 1}) {
    for (size_t index = 0; index < tensors.size(); ++index)
      plan.copy(outputs[index], tensors[index]);
    return;
  }
  constexpr size_t kLength = kTensorsPerLaunch / 2;
  for (size_t start = 0; start < tensors.size(); start += kLength) {
    plan.call(ForeachCopy, {piece(tensors, start, kLength), piece(outputs, start, kLength)});
  }
}

void check_and_unscale(Plan& plan, Value gradients, Value found_inf, Value inverse_scale) {
  constexpr size_t kLength = 250;
  decline_if(found_inf.tensor().numel() != 1 || inverse_scale.tensor().numel() != 1,
             "CANN would not check that the flag and the scale are one element each");
  List tensors = uniform_list(gradients, gradients);
  for (size_t start = 0; start < tensors.size(); start += kLength) {
    plan.call(CheckAndUnscale, {piece(tensors, start, kLength), found_inf, inverse_scale});
  }
}

void zero(Plan& plan, Value self) {
  List tensors = uniform_list(self, self);
  for (size_t start = 0; start < tensors.size(); start += kTensorsPerLaunch) {
    plan.call_listed(plan.kernel.aclnn, {piece(tensors, start, kTensorsPerLaunch)});
  }
}

void update_scale(Plan& plan, const Tensor& scale, const Tensor& tracker, const Tensor& found_inf,
                  Value growth, Value backoff, Value interval) {
  decline_if(!scale.is(kF32) || !tracker.is(kI32) || !found_inf.is(kF32) ||
                 scale.numel() * tracker.numel() * found_inf.numel() != 1,
             "the tensors are not a float32 scale, an int32 count and a float32 flag");
  Tensor value = scale.reshaped({1}), count = tracker.reshaped({1});
  plan.call_listed(plan.kernel.aclnn, {value, count, found_inf.reshaped({1}), growth, backoff,
                                       interval, value, count});
}

// aclnnApplyAdamWV2 counts the step itself, which torch has already done.
template <bool kDecoupledDecay>
void adam(Plan& plan, Value parameters, Value gradients, Value averages, Value squares,
          Value largest_squares, Value steps, double rate, double beta1, double beta2, double decay,
          double eps, bool amsgrad, bool maximize, Value scale, Value found_inf) {
  decline_if(!scale.is_none() || !found_inf.is_none(), "CANN's Adam has no gradient scaling");
  for (Value list : {gradients, averages, squares, steps, amsgrad ? largest_squares : steps}) {
    decline_if(list.size() != parameters.size(), "the lists differ in length");
  }
  for (int index = 0; index < parameters.size(); ++index) {
    auto item = [&](Value list) { return list[index].tensor().at_least_1d(); };
    Tensor parameter = item(parameters), gradient = item(gradients), step = item(steps);
    if (parameter.numel() == 0) continue;
    if (!kDecoupledDecay && decay != 0) {
      Tensor decayed = plan.scratch_like(gradient);
      plan.call(Add, {gradient, parameter, maximize ? -decay : decay, decayed});
      gradient = decayed;
    }
    Tensor steps_before = plan.scratch_like(step);
    plan.call(Adds, {step, -1, 1, steps_before});
    plan.call(ApplyAdamW, {parameter, item(averages), item(squares),
                           amsgrad ? item(largest_squares) : Tensor{}, gradient, steps_before, rate,
                           beta1, beta2, kDecoupledDecay ? decay : 0.0, eps, amsgrad, maximize});
  }
}

// The step inside npu_apply_adam_w, which has no bias correction: this late, CANN's own is 1.
void adam_w(Plan& plan, const Tensor& var, const Tensor& m, const Tensor& v, const Tensor& largest,
            const Tensor& grad, Value rate, Value beta1, Value beta2, Value decay, Value epsilon,
            Value maximize) {
  constexpr double kLateStep = 1e9;
  for (const Tensor* state : {&m, &v, &grad, largest ? &largest : &v}) {
    decline_if(state->sizes != var.sizes || state->dtype != var.dtype, "the tensors are not alike");
  }
  plan.call(ApplyAdamW, {var.at_least_1d(), m.at_least_1d(), v.at_least_1d(), largest.at_least_1d(),
                         grad.at_least_1d(), plan.full(DH_FLOAT32, {1}, kLateStep), rate, beta1,
                         beta2, decay, epsilon, bool(largest), maximize});
}

void sgd(Plan& plan, Value parameters, Value gradients, Value buffers, Value decay, Value momentum,
         Value rate, Value dampening, Value nesterov, Value maximize, Value first_step, Value scale,
         Value found_inf) {
  decline_if(!found_inf.is_none(), "CANN's SGD cannot skip a step");
  decline_if(dampening.real() < 0, "CANN documents no negative dampening");
  plan.call(FusedSgd, {uniform_list(parameters, parameters), uniform_list(gradients, parameters),
                       buffers.size() ? uniform_list(buffers, parameters) : List{}, scale, decay,
                       momentum, rate, dampening, nesterov, maximize, first_step});
}

const Kernels list_kernels[] = {
    unary("abs", "ForeachAbs"),
    unary("neg", "ForeachNeg"),
    unary("sign", "ForeachSign"),
    unary("reciprocal", "ForeachReciprocal"),
    unary("sqrt", "ForeachSqrt"),
    unary("exp", "ForeachExp"),
    unary("expm1", "ForeachExpm1"),
    unary("log", "ForeachLog"),
    unary("log1p", "ForeachLog1p"),
    unary("log2", "ForeachLog2"),
    unary("log10", "ForeachLog10"),
    unary("sin", "ForeachSin"),
    unary("cos", "ForeachCos"),
    unary("tan", "ForeachTan"),
    unary("asin", "ForeachAsin"),
    unary("acos", "ForeachAcos"),
    unary("atan", "ForeachAtan"),
    unary("sinh", "ForeachSinh"),
    unary("cosh", "ForeachCosh"),
    unary("tanh", "ForeachTanh"),
    unary("erf", "ForeachErf"),
    unary("erfc", "ForeachErfc"),
    unary("sigmoid", "ForeachSigmoid"),

    both_variants<InList, Scalar>("add", "Scalar", "self scalar", "ForeachAddScalarV2"),
    both_variants<InList, Scalar>("sub", "Scalar", "self scalar", "ForeachSubScalarV2"),
    both_variants<InList, Scalar>("mul", "Scalar", "self scalar", "ForeachMulScalarV2"),
    both_variants<InList, Scalar>("div", "Scalar", "self scalar", "ForeachDivScalarV2"),
    both_variants<InList, Scalar>("pow", "Scalar", "self exponent", "ForeachPowScalarV2"),
    both_variants<InList, Scalar>("maximum", "Scalar", "self scalar", "ForeachMaximumScalarV2"),
    both_variants<InList, Scalar>("minimum", "Scalar", "self scalar", "ForeachMinimumScalarV2"),
    both_variants<InList, Scalars>("add", "ScalarList", "self scalars", "ForeachAddScalarList"),
    both_variants<InList, Scalars>("sub", "ScalarList", "self scalars", "ForeachSubScalarList"),
    both_variants<InList, Scalars>("mul", "ScalarList", "self scalars", "ForeachMulScalarList"),
    both_variants<InList, Scalars>("div", "ScalarList", "self scalars", "ForeachDivScalarList"),

    both_variants<InList, InList, Scalar>("add", "List", "self other alpha", "ForeachAddListV2"),
    both_variants<InList, InList, Scalar>("sub", "List", "self other alpha", "ForeachSubListV2"),
    both_variants<InList, InList>("mul", "List", "self other", "ForeachMulList"),
    both_variants<InList, InList>("div", "List", "self other", "ForeachDivList"),
    both_variants<InList, InList>("maximum", "List", "self other", "ForeachMaximumList"),
    both_variants<InList, InList>("minimum", "List", "self other", "ForeachMinimumList"),
    both_variants<InList, InList, Scalar>("lerp", "Scalar", "self tensors1 weight",
                                          "ForeachLerpScalar"),
    both_variants<InList, InList, InList>("lerp", "List", "self tensors1 weights",
                                          "ForeachLerpList"),

    both_variants("addcmul", "Scalar", "self tensor1 tensor2 value", ForeachAddcmul),
    both_variants("addcdiv", "Scalar", "self tensor1 tensor2 value", ForeachAddcdiv),
    // CANN's own forms for a list of numbers want it uploaded; an optimizer's are all the same.
    both_variants("addcmul", "ScalarList", "self tensor1 tensor2 scalars", ForeachAddcmul),
    both_variants("addcdiv", "ScalarList", "self tensor1 tensor2 scalars", ForeachAddcdiv),
};

constexpr const char* kAdamArguments =
    "self grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps lr beta1 beta2 weight_decay eps "
    "amsgrad maximize grad_scale found_inf";

const Kernels kernels{
    {"npu::_adam_w_", "var m v largest_v grad lr beta1 beta2 weight_decay epsilon maximize",
     kStrided, adam_w},
    {"npu::_casts", "tensors dtype", kOwnOutputs, casts},
    {"aten::_foreach_norm.Scalar", "self ord dtype", kOwnOutputs, norms,
     aclnn<InList, Scalar, OutList>("ForeachNorm", kCoreFloats).generated()},
    {"aten::_amp_foreach_non_finite_check_and_unscale_", "self found_inf inv_scale", kStrided,
     check_and_unscale},
    {"aten::_amp_update_scale_",
     "self growth_tracker found_inf scale_growth_factor scale_backoff_factor growth_interval",
     kStrided, update_scale,
     aclnn<In, Aux, In, Double, Double, Int, Out, AuxOut>("AmpUpdateScale", kF32, 1).generated()},
    {"aten::_foreach_zero_", "self", kStrided, zero,
     aclnn<InList>("ForeachZeroInplace", kCoreFloats | kI16 | kI32).generated()},
    {"aten::_fused_adam_", kAdamArguments, kStrided, adam<false>},
    {"aten::_fused_adamw_", kAdamArguments, kStrided, adam<true>},
    {"aten::_fused_sgd_",
     "self grads momentum_buffer_list weight_decay momentum lr dampening nesterov maximize "
     "is_first_step grad_scale found_inf",
     kStrided, sgd},
};

}  // namespace
}  // namespace npu
