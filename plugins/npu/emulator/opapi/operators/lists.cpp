// Operators on lists of tensors.
#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/abs.h>
#include <ATen/ops/acos.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addcdiv.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/asin.h>
#include <ATen/ops/atan.h>
#include <ATen/ops/clamp_max.h>
#include <ATen/ops/clamp_min.h>
#include <ATen/ops/cos.h>
#include <ATen/ops/cosh.h>
#include <ATen/ops/div.h>
#include <ATen/ops/erf.h>
#include <ATen/ops/erfc.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/expm1.h>
#include <ATen/ops/log.h>
#include <ATen/ops/log10.h>
#include <ATen/ops/log1p.h>
#include <ATen/ops/log2.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/neg.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/reciprocal.h>
#include <ATen/ops/sigmoid.h>
#include <ATen/ops/sign.h>
#include <ATen/ops/sin.h>
#include <ATen/ops/sinh.h>
#include <ATen/ops/sqrt.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/tan.h>
#include <ATen/ops/tanh.h>

#include <cstdio>
#include <mutex>

#include "opapi/kernel.h"

namespace emulator {
namespace {

// Tiling has room for 50 members, and passes over any others without complaint.
void fitsListTiling(const Call& call) {
  for (const Argument& argument : call.arguments) {
    require(argument.tensors.size() <= 50, byTiling(call), "a card would compute only 50 of ",
            argument.tensors.size(), " members");
  }
  parallelLists(call);
}

// A number is a double, an int64, or of the dtype that the kernel reads it in.
void numbersSuitLists(const Call& call) {
  const Dtypes members = only(call.tensors[0].dtype);
  const bool generated = call.op->limits.isGenerated();
  const Dtypes reals = F64 | (members == F16 && !generated ? F16 : F32);
  const Dtypes allowed = members & FLOATS ? reals : generated ? I64 : INDEX;
  for (const Argument& argument : call.arguments) {
    for (const Number& number : argument.numbers) {
      require(only(number.dtype) & allowed, kRefused, "the number must have a dtype among ",
              namesOf(allowed));
    }
  }
}

double firstListNumber(const Call& call) {
  return std::visit([](auto value) { return double(std::real(value)); },
                    call.arguments[1].numbers[0].value());
}

// Not even an infinity may lie outside the members' range.
void boundFitsMembers(const Call& call) {
  const DataType dtype = call.tensors[0].dtype;
  if (call.arguments[1].numbers[0].dtype == dtype) return;
  const double largest = dtype == kFloat16    ? double(std::numeric_limits<at::Half>::max())
                         : dtype == kBFloat16 ? double(std::numeric_limits<at::BFloat16>::max())
                         : dtype == kFloat    ? double(std::numeric_limits<float>::max())
                                              : double(INT32_MAX);
  const double bound = firstListNumber(call);
  require(!(bound > largest || bound < -largest - (dtype == kInt32)), kRefused,
          "the bound is outside the range of ", nameOf(dtype));
}

void oneListDtype(const Call& call) {
  require(!call.arguments[0].tensors.empty(), kRefused, "the list is empty");
  for (const int index : call.arguments[0].tensors) {
    require(call.tensors[index].dtype == call.tensors[0].dtype, byTiling(call),
            "the dtypes differ");
  }
}

void copiesOrCasts(const Call& call) {
  const Dtypes from = only(call.tensors.front().dtype), to = only(call.tensors.back().dtype);
  const bool casts = (from | to) == (F32 | F16) || (from | to) == (F32 | BF16);
  require(from == to || (casts && settings.cann >= kCann91), kRefused,
          "it casts only between float32 and half precision, and only since CANN 9.1");
}

void oneNormEach(const Call& call) {
  const double order = firstListNumber(call);
  require(order == 1 || order == 2, kRefused, "only the 1-norm and the 2-norm exist");
  require(call.arguments[2].tensors.size() == call.arguments[0].tensors.size(), byTiling(call),
          "the lists differ in length");
  for (const int index : call.arguments[2].tensors) {
    require(call.tensors[index].numel() == 1 && call.tensors[index].dtype == call.tensors[0].dtype,
            byTiling(call), "a norm must be one element of the members' dtype");
  }
}

void nothingEmptyToUnscale(const Call& call) {
  for (const Layout& tensor : call.tensors) {
    require(tensor.numel() > 0, byTiling(call), "a tensor is empty");
  }
}

constexpr Limits lists(std::initializer_list<Dtypes> sets) {
  return takes(sets).check(fitsListTiling);
}

constexpr Limits listsAndNumbers(Dtypes dtypes) {
  return lists({dtypes}).check(numbersSuitLists).generated();
}

// The hand-written operators. They give the output list to the kernel as it is, strides unread.
constexpr Limits listsV2(Dtypes dtypes, int output) {
  return lists({dtypes}).check(numbersSuitLists).dense({output}).exact();
}

// Those round their number to float16 for members of that dtype, though not to bfloat16.
at::Scalar numberFor(In member, Scalar number) {
  return member.scalar_type() == at::kHalf ? double(at::Half(number.toDouble())) : number;
}

Tensor widenedMember(In member) {
  return member.is_floating_point() ? member.to(at::kFloat) : member;
}

Tensors map(List list, c10::function_ref<Tensor(size_t)> function) {
  Tensors results;
  for (size_t i = 0; i < list.size(); ++i) results.push_back(function(i));
  return results;
}

template <Tensor (*function)(In)>
Tensors each(List x, OutList) {
  return map(x, [&](size_t i) { return function(x[i]); });
}

template <Tensor (*function)(In, In)>
Tensors withList(List a, List b, OutList) {
  return map(a, [&](size_t i) { return function(a[i], b[i]); });
}

template <Tensor (*function)(In, Scalar)>
Tensors eachWithScalar(List a, Scalar b, OutList) {
  return map(a, [&](size_t i) { return function(widenedMember(a[i]), numberFor(a[i], b)); });
}

template <Tensor (*function)(In, Scalar)>
Tensors withScalars(List a, Scalars b, OutList) {
  return map(a, [&](size_t i) { return function(a[i], b[i]); });
}

template <Tensor (*function)(In, In, Scalar)>
Tensors withScaledList(List a, List b, Scalar alpha, OutList) {
  return map(a, [&](size_t i) {
    return function(widenedMember(a[i]), widenedMember(b[i]), numberFor(a[i], alpha));
  });
}

using Ternary = Tensor (*)(In, In, In, Scalar);

template <Ternary function>
Tensors scaled(List x, List a, List b, Scalar value, OutList) {
  return map(x, [&](size_t i) {
    return function(widenedMember(x[i]), widenedMember(a[i]), widenedMember(b[i]),
                    numberFor(x[i], value));
  });
}

template <Ternary function>
Tensors scaledEach(List x, List a, List b, In values, OutList) {
  return map(x, [&](size_t i) { return function(x[i], a[i], b[i], values[i].item()); });
}

// Phase one takes a strided member and makes a dense copy of it. These operators' definitions have
// no output, so nothing in CANN's source copies the result back. torch_npu sends such members all
// the same, so they get their result here, and their user a warning.
void warnsOfLostUpdates(const Call& call) {
  const auto dense = [&](int index) { return call.tensors[index].contiguous(); };
  if (std::ranges::all_of(call.arguments[0].tensors, dense)) return;
  constexpr const char* kFinding = "a card would update only a copy of a strided member";
  require(!settings.sanitize, kRefused, kFinding);
  static std::once_flag warned;
  std::call_once(warned,
                 [&] { std::fprintf(stderr, "emulator: %s: %s\n", call.op->name, kFinding); });
}

Tensor plus(In a, Scalar b) { return a.add(b); }
Tensor minus(In a, Scalar b) { return a.sub(b); }

Tensor rounded(In x, int64_t mode) {
  switch (mode) {
    case 1:
      return x.round();
    case 2:
      return x.floor();
    case 3:
      return x.ceil();
    case 5:
      return x.trunc();
    case 7:
      return x.frac();
    default:
      fail(kNotEmulated, "rounding mode ", mode, " is not emulated");
  }
}

}  // namespace

ACLNN(ForeachAbs, lists({FLOATS}).generated(), each<at::abs>);
ACLNN(ForeachAcos, lists({FLOATS}).generated(), each<at::acos>);
ACLNN(ForeachAsin, lists({FLOATS}).generated(), each<at::asin>);
ACLNN(ForeachAtan, lists({FLOATS}).generated(), each<at::atan>);
ACLNN(ForeachCos, lists({FLOATS}).generated(), each<at::cos>);
ACLNN(ForeachCosh, lists({FLOATS}).generated(), each<at::cosh>);
ACLNN(ForeachErf, lists({FLOATS}).generated(), each<at::erf>);
ACLNN(ForeachErfc, lists({FLOATS}).generated(), each<at::erfc>);
ACLNN(ForeachExp, lists({FLOATS}).generated(), each<at::exp>);
ACLNN(ForeachExpm1, lists({FLOATS}).generated(), each<at::expm1>);
ACLNN(ForeachLog, lists({FLOATS}).generated(), each<at::log>);
ACLNN(ForeachLog10, lists({FLOATS}).generated(), each<at::log10>);
ACLNN(ForeachLog1p, lists({FLOATS}).generated(), each<at::log1p>);
ACLNN(ForeachLog2, lists({FLOATS}).generated(), each<at::log2>);
ACLNN(ForeachNeg, lists({FLOATS | I32}).generated(), each<at::neg>);
ACLNN(ForeachReciprocal, lists({FLOATS}).generated(), each<at::reciprocal>);
ACLNN(ForeachSigmoid, lists({FLOATS}).generated(), each<at::sigmoid>);
ACLNN(ForeachSign, lists({FLOATS | INDEX | I8}).generated(), each<at::sign>);
ACLNN(ForeachSin, lists({FLOATS}).generated(), each<at::sin>);
ACLNN(ForeachSinh, lists({FLOATS}).generated(), each<at::sinh>);
ACLNN(ForeachSqrt, lists({FLOATS}).generated(), each<at::sqrt>);
ACLNN(ForeachTan, lists({FLOATS}).generated(), each<at::tan>);
ACLNN(ForeachTanh, lists({FLOATS}).generated(), each<at::tanh>);
ACLNN(ForeachAddListV2, listsV2(FLOATS | I32, 2), withScaledList<at::add>);
ACLNN(ForeachAddScalarV2, listsV2(FLOATS | I32, 1), eachWithScalar<plus>);
ACLNN(ForeachAddScalarList, listsAndNumbers(FLOATS | I32), withScalars<plus>);
ACLNN(ForeachSubListV2, listsV2(FLOATS | I32, 2), withScaledList<at::sub>);
ACLNN(ForeachSubScalarV2, listsV2(FLOATS | I32, 1), eachWithScalar<minus>);
ACLNN(ForeachSubScalarList, listsAndNumbers(FLOATS | I32), withScalars<minus>);
ACLNN(ForeachMulList, lists({FLOATS | I32}).generated(), withList<at::mul>);
ACLNN(ForeachMulScalarV2, listsV2(FLOATS | I32, 1), eachWithScalar<at::mul>);
ACLNN(ForeachMulScalarList, listsAndNumbers(FLOATS | I32), withScalars<at::mul>);
ACLNN(ForeachDivList, lists({FLOATS}).generated(), withList<at::div>);
ACLNN(ForeachDivScalarV2, listsV2(FLOATS, 1), eachWithScalar<at::div>);
ACLNN(ForeachDivScalarList, listsAndNumbers(FLOATS), withScalars<at::div>);
ACLNN(ForeachMaximumList, lists({FLOATS | I32}).generated(), withList<at::clamp_min>);
ACLNN(ForeachMaximumScalarV2, listsV2(FLOATS | I32, 1).check(boundFitsMembers),
      eachWithScalar<at::clamp_min>);
ACLNN(ForeachMaximumScalarList, lists({FLOATS | I32}).generated(), withScalars<at::clamp_min>);
ACLNN(ForeachMinimumList, lists({FLOATS | I32}).generated(), withList<at::clamp_max>);
ACLNN(ForeachMinimumScalarV2, listsV2(FLOATS | I32, 1).check(boundFitsMembers),
      eachWithScalar<at::clamp_max>);
ACLNN(ForeachMinimumScalarList, lists({FLOATS | I32}).generated(), withScalars<at::clamp_max>);
ACLNN(ForeachPowList, lists({FLOATS | I32}).generated(), withList<at::pow>);
ACLNN(ForeachPowScalarV2, listsV2(FLOATS, 1), eachWithScalar<at::pow>);
ACLNN(ForeachPowScalarList, lists({FLOATS | I32}).generated(), withScalars<at::pow>);
ACLNN(ForeachPowScalarAndTensor, lists({FLOATS | I32}).generated(),
      [](Scalar base, List x, OutList) {
        return map(x, [&](size_t i) { return at::pow(base, x[i]); });
      });
ACLNN(ForeachAddcmulScalarV2, listsV2(FLOATS | I32, 3), scaled<at::addcmul>);
ACLNN(ForeachAddcdivScalarV2, listsV2(FLOATS, 3), scaled<at::addcdiv>);
ACLNN(ForeachAddcmulScalarList, lists({FLOATS | I32}).generated(), scaledEach<at::addcmul>);
ACLNN(ForeachAddcdivScalarList, lists({FLOATS}).generated(), scaledEach<at::addcdiv>);
ACLNN(ForeachLerpList, lists({FLOATS}).generated(), [](List a, List b, List weight, OutList) {
  return map(a, [&](size_t i) { return a[i].lerp(b[i], weight[i]); });
});
ACLNN(ForeachLerpScalar, listsAndNumbers(FLOATS), [](List a, List b, Scalar weight, OutList) {
  return map(a, [&](size_t i) { return a[i].lerp(b[i], weight); });
});
ACLNN(ForeachRoundOffNumberV2, lists({FLOATS}).dense({1}), [](List x, Scalar mode, OutList) {
  return map(x, [&](size_t i) { return rounded(x[i], mode.toLong()); });
});
ACLNN(ForeachCopy,
      moves({REALS | U16 | U32 | BOOL}).check(oneListDtype).check(copiesOrCasts).generated(),
      [](List x, OutList) { return x; });
ACLNN(ForeachZeroInplace, lists({FLOATS | I16 | I32}).check(warnsOfLostUpdates).exact().generated(),
      [](InOutList x) {
        for (In member : x) member.zero_();
      });
ACLNN(ForeachNorm, takes({FLOATS}).check(oneListDtype).check(oneNormEach).generated(),
      [](List x, Scalar p, OutList out) {
        return map(x, [&](size_t i) { return x[i].norm(p).reshape_as(out.at(i)); });
      });

ACLNN(ForeachNonFiniteCheckAndUnscale,
      takes({FLOATS, F32})
          .check(oneListDtype)
          .check(nothingEmptyToUnscale)
          .check(warnsOfLostUpdates)
          .exact()
          .generated(),
      [](InOutList grads, InOut found, In inverse_scale) {
        at::_amp_foreach_non_finite_check_and_unscale_(grads, found, inverse_scale);
      });

}  // namespace emulator
