// The pointwise operators that are not structured.
#include "shape_rules/rules.h"

namespace devicehub {
namespace {

bool is_real_number(at::ScalarType dtype) {
  return dtype != at::kBool && !c10::isComplexType(dtype);
}

Results like_real_input(const Inputs& in) {
  require(is_real_number(in.dtype(0)));
  return Specs{broadcast_spec(in, in.dtype(0))};
}

Results like_floating_input(const Inputs& in) {
  require(c10::isFloatingType(in.dtype(0)));
  return like_real_input(in);
}

Results promoted_pair(const Inputs& in) {
  const at::ScalarType dtype = promoted_dtype(in, {0, 1});
  require(is_real_number(dtype));
  return Specs{broadcast_spec(in, dtype)};
}

Results from_two_parts(const Inputs& in) {
  require(in.dtype(0) == in.dtype(1) && (in.dtype(0) == at::kFloat || in.dtype(0) == at::kDouble));
  return Specs{broadcast_spec(in, c10::toComplexType(in.dtype(0)))};
}

const Rules kPointwise{
    {"relu hardtanh", like_real_input},
    {"hardswish logit native_dropout_backward", like_floating_input},
    {"hardswish_backward hardtanh_backward mish_backward _prelu_kernel floor_divide "
     "remainder.Scalar_Tensor",
     promoted_pair},
    {"isnan logical_not logical_and logical_or logical_xor",
     [](const Inputs& in) -> Results { return Specs{broadcast_spec(in, at::kBool)}; }},
    {"abs",
     [](const Inputs& in) -> Results {
       require(in.dtype(0) != at::kBool);
       return Specs{broadcast_spec(in, c10::toRealValueType(in.dtype(0)))};
     }},
    {"complex polar", from_two_parts},
    {"nan_to_num _conj_physical",
     [](const Inputs& in) -> Results { return Specs{broadcast_spec(in, in.dtype(0))}; }},
    {"rsub.Tensor",
     [](const Inputs& in) -> Results {
       const at::ScalarType dtype = promoted_dtype(in, {0, 1});
       require(in.dtype(0) != at::kBool && in.dtype(1) != at::kBool &&
               c10::canCast(in[2].toScalar().type(), dtype) && !in[2].toScalar().isBoolean());
       return Specs{broadcast_spec(in, dtype)};
     }},
    {"gelu gelu_backward",
     [](const Inputs& in) -> Results {
       const std::string& approximate = in[in.size() - 1].toStringRef();
       require(approximate == "none" || approximate == "tanh");
       return kUnknown;
     }},
    {"where.self",
     [](const Inputs& in) -> Results {
       require(in.dtype(0) == at::kBool);
       return Specs{broadcast_spec(in, promoted_dtype(in, {1, 2}))};
     }},
};

}  // namespace
}  // namespace devicehub
