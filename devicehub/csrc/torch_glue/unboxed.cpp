#include "torch_glue/unboxed.h"

#include <ATen/ops/_foreach_add_ops.h>
#include <ATen/ops/_foreach_addcdiv_ops.h>
#include <ATen/ops/_foreach_addcmul_ops.h>
#include <ATen/ops/_foreach_mul_ops.h>
#include <ATen/ops/_foreach_sqrt_ops.h>
#include <ATen/ops/_softmax_backward_data_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/argmax_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/clamp_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/cumsum_ops.h>
#include <ATen/ops/embedding_ops.h>
#include <ATen/ops/eq_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/gelu_backward_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/masked_fill_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/native_batch_norm_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/where_ops.h>

#include "dispatch/dispatch.h"

namespace devicehub {
namespace {

template <class Result, class... Arguments>
Result call_borrowing(Operator& op, Arguments... arguments) {
  BorrowedStack borrowed(arguments...);
  dispatch(op, borrowed.stack, &borrowed);
  if constexpr (std::is_reference_v<Result>) {
    // The first argument is written in place, or else the last is `out`.
    const auto all = std::tie(arguments...);
    constexpr bool kInPlace = std::is_same_v<decltype(std::get<0>(all)), Result>;
    return std::get<kInPlace ? 0 : sizeof...(arguments) - 1>(all);
  } else if constexpr (!std::is_void_v<Result>) {
    return c10::impl::PopResult<Result>::call(borrowed.stack);
  }
}

template <class Signature>
struct Entry;

template <class Result, class... Arguments>
struct Entry<Result(Arguments...)> {
  static std::optional<torch::CppFunction> of(Operator& op) {
    try {
      op.handle.typed<Result(Arguments...)>();
    } catch (const c10::Error&) {
      return std::nullopt;  // a few types have two forms in C++
    }
    return torch::CppFunction([&op](Arguments... arguments) -> Result {
      return call_borrowing<Result, Arguments...>(op, std::forward<Arguments>(arguments)...);
    });
  }
};

// What torch derives the C++ signature from.
std::string types_of(const c10::FunctionSchema& schema) {
  std::string types;
  for (const auto* part : {&schema.arguments(), &schema.returns()}) {
    for (const c10::Argument& each : *part)
      types.append(each.real_type()->str()).append(each.alias_info() ? "!," : ",");
    types += ';';
  }
  return types;
}

template <class... Examples>
auto entries_like() {
  const auto types = [](const char* name, const char* overload) {
    return types_of(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).schema());
  };
  return std::unordered_map<std::string, std::optional<torch::CppFunction> (*)(Operator&)>{
      {types(Examples::name, Examples::overload_name), Entry<typename Examples::schema>::of}...};
}

}  // namespace

std::optional<torch::CppFunction> unboxed_entry(Operator& op) {
  using namespace at::_ops;
  static const auto entries =
      entries_like<_foreach_add__List, _foreach_add__Scalar, _foreach_add__Tensor,
                   _foreach_addcdiv__ScalarList, _foreach_addcmul__Scalar, _foreach_mul__List,
                   _foreach_mul__ScalarList, _foreach_sqrt, _softmax, _softmax_backward_data,
                   add_Tensor, add__Tensor, add_out, addcmul, addcmul_, addmm, argmax, cat, clamp,
                   convolution, cumsum, embedding, eq_Scalar, fill__Scalar, gelu, gelu_backward,
                   index_select, masked_fill__Scalar, mul_Tensor, mul__Tensor, native_batch_norm,
                   native_layer_norm, neg, neg_, sum, sum_dim_IntList, where_self>();
  const auto found =
      op.name.starts_with("aten::") ? entries.find(types_of(op.schema())) : entries.end();
  return found == entries.end() ? std::nullopt : found->second(op);
}

}  // namespace devicehub
