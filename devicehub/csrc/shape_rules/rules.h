// Shape rules, for operators whose results torch's own C++ cannot give without computing them.
// Structured operators and most composite ones need none: see calls/shape_inference.h.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "storage/spec.h"

namespace devicehub {

using Specs = c10::SmallVector<Spec, 2>;
using Results = std::optional<Specs>;

// The shapes depend on values. From a structured or composite operator's rule it means "checks
// passed, now ask torch".
inline constexpr std::nullopt_t kUnknown = std::nullopt;

std::string describe(const Results& results);

// IValue::isScalar leaves out the integers past int64.
inline bool is_number(const c10::IValue& value) { return value.isScalar() || value.isUnsigned(); }

// A call's arguments in schema order, without the `out=` ones.
class Inputs {
 public:
  Inputs(c10::ArrayRef<c10::IValue> arguments, size_t count) : values_(arguments.slice(0, count)) {}

  const c10::IValue& operator[](size_t index) const { return values_[index]; }
  size_t size() const { return values_.size(); }
  const at::Tensor& tensor(size_t index) const { return values_[index].toTensor(); }
  bool given(size_t index) const {
    return !values_[index].isNone() && (!values_[index].isTensor() || tensor(index).defined());
  }
  at::ScalarType dtype(size_t index) const { return tensor(index).scalar_type(); }

  // Only for the rule of an `out=` overload: its first `out=` tensor.
  const at::Tensor& destination() const { return values_.end()->toTensor(); }

 private:
  c10::ArrayRef<c10::IValue> values_;
};

// A rule gives one Spec for each tensor returned, with the strides that the CPU's would have. It
// belongs to the functional variant, unless there is none with the same inputs. It reads no values.
using Rule = Results (*)(const Inputs&);

// A rule need not explain itself: a call that fails this, or makes torch throw, goes to the CPU,
// which raises torch's own error if the call is indeed invalid.
inline void require(bool condition, const char* what = "its arguments are unusual") {
  TORCH_CHECK(condition, what);
}

// A static instance adds rules: for names such as "relu" or "where.self", separated by spaces.
// They are aten's unless they say otherwise.
struct Rules {
  Rules(std::initializer_list<std::pair<const char*, Rule>> rules);
};

Rule find_rule(const std::string& op);
std::vector<std::string> operators_with_rules();

// The tensor inputs broadcast together, laid out like the first of them that has the full shape.
Spec broadcast_spec(const Inputs& inputs, at::ScalarType dtype);

// torch refuses to fill a tensor with a number that overflows its dtype.
void require_fits(const c10::IValue& number, at::ScalarType dtype);

// The promoted dtype of the tensor or Scalar inputs at these positions.
at::ScalarType promoted_dtype(const Inputs& inputs, std::initializer_list<size_t> positions);

}  // namespace devicehub
