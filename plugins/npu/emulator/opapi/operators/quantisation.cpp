// Between floats and small integers.
#include "opapi/operators/quantisation.h"

#include <ATen/ops/arange.h>

namespace emulator {
namespace {

// An int32 holds eight signed numbers of 4 bits, the first in its lowest bits.
Tensor nibbles(In words) {
  const Tensor shifts = at::arange(28, -1, -4, at::kInt);
  return words.unsqueeze(-1).bitwise_left_shift(shifts).bitwise_right_shift(28).flatten(
      words.dim() ? -2 : 0);
}

void suitsAntiQuant(const Call& call) {
  Shape shape = call.tensor(0).shape;
  if (call.tensor(0).dtype == kInt32) {
    if (shape.empty()) shape = {1};
    shape.back() *= 8;
  }
  agree::withShape(call, {5}, shape);
  agree::withDtype(call.tensor(5), DataType(call.arguments[3].word.integer));
  const Shape& scale = call.tensor(1).shape;
  require(!shape.empty() && (scale == Shape{1} || scale == Shape{shape.back()}), kRefused,
          "the scale must be a vector, of one element or one for each column");
  require(!call.arguments[4].word.integer, kUnsupported, "sqrtMode is not emulated");
}

}  // namespace

ACLNN(AscendAntiQuant,
      takes({I8 | I32, F32 | BF16, F32 | BF16, F16 | BF16})
          .check(suitsAntiQuant)
          .check(agree::inDtype<1, 2>)
          .check(agree::inShape<1, 2>),
      [](In x, In scale, Opt offset, int64_t, bool, Out) {
        const Tensor numbers = x.scalar_type() == at::kInt ? nibbles(x) : x;
        return (offset ? numbers + *offset : numbers) * scale;
      });

}  // namespace emulator
