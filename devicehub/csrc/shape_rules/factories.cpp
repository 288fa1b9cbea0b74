// Factories reach the device as their `out=` overloads, whose dtype is the destination's.
#include <cmath>

#include "shape_rules/common.h"

namespace devicehub {
namespace {

Results shaped(c10::IntArrayRef sizes, const Inputs& in) {
  for (int64_t size : sizes) require(size >= 0);
  return Specs{contiguous_spec(sizes, in.destination().scalar_type())};
}

// How many steps fit between start and end, as a fraction.
double steps_in_range(const Inputs& in) {
  const at::ScalarType dtype = in.destination().scalar_type();
  require(dtype != at::kBool && !c10::isComplexType(dtype));
  const double start = in[0].toScalar().toDouble();
  const double end = in[1].toScalar().toDouble();
  const double step = in[2].toScalar().toDouble();
  // The CPU truncates fractional bounds for integer results, by rules that differ between releases.
  require(c10::isFloatingType(dtype) ||
              (start == std::trunc(start) && end == std::trunc(end) && step == std::trunc(step)),
          "it has fractional bounds and an integer result");
  const double steps = (end - start) / step;
  require(step != 0 && steps >= 0 && steps < 0x1p52);
  return steps;
}

Results arange(const Inputs& in) {
  auto count = static_cast<int64_t>(std::ceil(steps_in_range(in)));
  if (in[0].isInt() && in[1].isInt() && in[2].isInt()) {
    const int64_t step = in[2].toInt();
    count = (in[1].toInt() - in[0].toInt() + step - (step > 0 ? 1 : -1)) / step;
  }
  return shaped({count}, in);
}

// Every number must be exact in the dtype.
Results randperm(const Inputs& in) {
  const int64_t count = in[0].toInt();
  const at::ScalarType dtype = in.destination().scalar_type();
  require(count <= largest_exact_integer(dtype) + 1, "its dtype cannot hold so many whole numbers");
  if (count > 0) require_fits(count - 1, dtype);
  return shaped({count}, in);
}

const Rules kFactories{
    {"devicehub::repack", [](const Inputs& in) { return shaped(in.tensor(0).sizes(), in); }},
    // torch's own form clones the whole storage, and fails if that ends within an element.
    {"copy_", [](const Inputs& in) -> Results { return Specs{spec_of(in.tensor(0))}; }},
    {"arange.start_out", arange},
    {"range.out",
     [](const Inputs& in) { return shaped({static_cast<int64_t>(steps_in_range(in)) + 1}, in); }},
    {"linspace.out logspace.out", [](const Inputs& in) { return shaped({in[2].toInt()}, in); }},
    {"eye.out", [](const Inputs& in) { return shaped({in[0].toInt(), in[0].toInt()}, in); }},
    {"eye.m_out", [](const Inputs& in) { return shaped({in[0].toInt(), in[1].toInt()}, in); }},
    {"randperm.generator_out", randperm},
};

}  // namespace
}  // namespace devicehub
