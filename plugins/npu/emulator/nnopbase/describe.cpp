// Calls and operators as JSON, for the trace and for checks against CANN's documents.
#include <charconv>
#include <cmath>

#include "nnopbase/executor.h"
#include "runtime/api.h"

namespace emulator {
namespace {

auto& operators = *new std::vector<const Operator*>;

template <class Items, class Describe>
std::string array(const Items& items, Describe describe) {
  std::string result;
  for (const auto& item : items) result += text(result.empty() ? "" : ",", describe(item));
  return "[" + result + "]";
}

std::string json(bool flag) { return flag ? "true" : "false"; }
std::string json(int64_t integer) { return text(integer); }

// JSON has no infinities, so they and NaN are strings.
std::string json(double real) {
  char digits[32];
  const std::string written(digits, std::to_chars(digits, std::end(digits), real).ptr);
  return std::isfinite(real) ? written : jsonString(written);
}

std::string json(std::complex<double> number) {
  return text("[", json(number.real()), ",", json(number.imag()), "]");
}

std::string scalar(const Number& number) {
  return text("{\"dtype\":\"", nameOf(number.dtype),
              "\",\"value\":", std::visit([](auto value) { return json(value); }, number.value()),
              "}");
}

std::string describe(const Call& call, Kind kind, const Argument& argument) {
  const auto tensor = [&](int index) -> std::string {
    if (index == Argument::kAbsent) return "null";
    const Layout& layout = call.tensors[index];
    return text("{\"dtype\":\"", nameOf(layout.dtype), "\",\"format\":\"", nameOf(layout.format),
                "\",\"shape\":", layout.shape, ",\"strides\":", layout.strides,
                ",\"offset\":", layout.offset, ",\"storage\":", layout.storage_shape, "}");
  };
  if (!argument.present) return "null";
  switch (kind) {
    case Kind::kTensor:
      return tensor(argument.tensors[0]);
    case Kind::kTensorList:
      return array(argument.tensors, tensor);
    case Kind::kScalar:
      return scalar(argument.numbers[0]);
    case Kind::kScalarList:
      return array(argument.numbers, scalar);
    case Kind::kIntArray:
    case Kind::kBoolArray:
      return text(argument.integers);
    case Kind::kString:
      return jsonString(argument.string);
    case Kind::kBool:
      return json(argument.word.integer != 0);
    case Kind::kFloat:
    case Kind::kDouble:
      return json(argument.word.real);
    default:
      return json(argument.word.integer);
  }
}

std::string describeOperator(const Operator* op) {
  constexpr const char* kTypes[] = {
      "aclTensor*",    "aclTensorList*", "aclScalar*",  "aclScalarList*", "aclIntArray*",
      "aclBoolArray*", "char*",          "int64_t",     "uint64_t",       "int32_t",
      "int8_t",        "bool",           "aclDataType", "float",          "double"};
  const Limits& limits = op->limits;
  size_t position = 0;
  const std::string parameters = array(op->parameters, [&](const Parameter& parameter) {
    std::string members = text("\"type\":\"", kTypes[static_cast<int>(parameter.kind)], "\"");
    if (parameter.holdsTensors()) {
      members += text(",\"written\":", json(parameter.role != Role::kRead),
                      ",\"dtypes\":", namesOf(limits.dtypesAt(position++)));
    }
    return "{" + members + "}";
  });
  return text("{\"name\":\"", op->name, "\",\"parameters\":", parameters,
              ",\"generated\":", json(limits.isGenerated()), ",\"most_rank\":", limits.most_rank,
              ",\"since\":\"", limits.first_release / 10, ".", limits.first_release % 10, "\"}");
}

}  // namespace

std::string describe(const Call& call) {
  const Parameter* parameter = call.op->parameters.data();
  return array(call.arguments, [&](const Argument& argument) {
    return describe(call, parameter++->kind, argument);
  });
}

bool enrol(const Operator& op) {
  operators.push_back(&op);
  return true;
}

// Not CANN's.
ACL_API const char* devicehubEmulatorOperators() {
  static const std::string description = array(operators, describeOperator);
  return description.c_str();
}

}  // namespace emulator
