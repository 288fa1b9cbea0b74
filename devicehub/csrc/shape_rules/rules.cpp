#include "shape_rules/rules.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include <sstream>

namespace devicehub {
namespace {

std::unordered_map<std::string, Rule>& all_rules() {
  static auto& rules = *new std::unordered_map<std::string, Rule>;
  return rules;
}

}  // namespace

std::string describe(const Results& results) {
  if (!results) return "unknown results";
  std::string text = "the results";
  for (const Spec& spec : *results) text += " " + describe(spec);
  return text;
}

Rules::Rules(std::initializer_list<std::pair<const char*, Rule>> rules) {
  for (const auto& [names, rule] : rules) {
    std::istringstream words(names);
    for (std::string name; words >> name;)
      all_rules()[name.find("::") == std::string::npos ? "aten::" + name : name] = rule;
  }
}

Rule find_rule(const std::string& op) {
  const auto found = all_rules().find(op);
  return found == all_rules().end() ? nullptr : found->second;
}

std::vector<std::string> operators_with_rules() {
  std::vector<std::string> names;
  for (const auto& [name, rule] : all_rules()) names.push_back(name);
  return names;
}

Spec broadcast_spec(const Inputs& inputs, at::ScalarType dtype) {
  c10::DimVector shape;
  const auto is_tensor = [&](size_t i) { return inputs[i].isTensor() && inputs.given(i); };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_tensor(i)) shape = at::infer_size_dimvector(shape, inputs.tensor(i).sizes());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_tensor(i) && inputs.tensor(i).sizes() == shape)
      return dense_like(inputs.tensor(i), dtype);
  }
  return contiguous_spec(shape, dtype);
}

void require_fits(const c10::IValue& number, at::ScalarType dtype) {
  if (!is_number(number)) return;
  const c10::Scalar scalar = number.toScalar();
  switch (dtype) {
#define CONVERT(Type, name)  \
  case at::ScalarType::name: \
    return void(scalar.to<Type>());
    AT_FORALL_SCALAR_TYPES_AND2(Half, BFloat16, CONVERT)
#undef CONVERT
    default:
      return;
  }
}

at::ScalarType promoted_dtype(const Inputs& inputs, std::initializer_list<size_t> positions) {
  at::native::ResultTypeState state;
  for (size_t i : positions) {
    state = inputs[i].isTensor()
                ? at::native::update_result_type_state(inputs.tensor(i), state)
                : at::native::update_result_type_state(inputs[i].toScalar(), state);
  }
  return at::native::result_type(state);
}

}  // namespace devicehub
