// Random sampling.
#include <ATen/Dispatch.h>

#include "shape_rules/common.h"

namespace devicehub {
namespace {

Results multinomial(const Inputs& in) {
  require_floating(in, 0);
  const at::Tensor& weights = in.tensor(0);
  const int64_t samples = in[1].toInt();
  require((weights.dim() == 1 || weights.dim() == 2) && samples > 0 && weights.size(-1) > 0 &&
          (in[2].toBool() || samples <= weights.size(-1)));
  c10::DimVector sizes(weights.sizes());
  sizes.back() = samples;
  return Specs{contiguous_spec(sizes, at::kLong)};
}

Results dropout(const Inputs& in) {
  require_floating(in, 0);
  require(in[1].toDouble() >= 0 && in[1].toDouble() <= 1);
  return Specs{dense_like(in.tensor(0), in.dtype(0)), dense_like(in.tensor(0), at::kBool)};
}

// Whether both ends are in the range of the dtype of the tensor that is filled.
bool holds(const Inputs& in, double low, double high) {
  return AT_DISPATCH_ALL_TYPES_AND3(
      at::kHalf, at::kBFloat16, at::kBool, c10::toRealValueType(in.dtype(0)), "random", [&] {
        using Limits = std::numeric_limits<scalar_t>;
        return static_cast<double>(Limits::lowest()) <= low && low <= high &&
               high <= static_cast<double>(Limits::max());
      });
}

Results integers_between(const Inputs& in, int64_t from, const c10::IValue& to) {
  // Rounding could take a number out of the range, which the CPU then narrows.
  const int64_t exact = largest_exact_integer(in.dtype(0));
  require(!c10::isFloatingType(in.dtype(0)) ||
              (-exact <= from && (to.isNone() || to.toInt() <= exact + 1)),
          "its dtype cannot hold all whole numbers of the range");
  require(to.isNone() ? holds(in, from, from)
                      : from < to.toInt() && holds(in, from, to.toInt() - 1));
  return unchanged(in);
}

const Rules kSampling{
    {"multinomial", multinomial},
    {"native_dropout", dropout},
    {"uniform_",
     [](const Inputs& in) {
       const double from = in[1].toDouble(), to = in[2].toDouble();
       require(!c10::isIntegralType(in.dtype(0), true) && holds(in, from, to) &&
               holds(in, 0, to - from));
       return unchanged(in);
     }},
    {"normal_",
     [](const Inputs& in) {
       require(!c10::isIntegralType(in.dtype(0), true) && in[2].toDouble() >= 0);
       return unchanged(in);
     }},
    {"bernoulli_.float",
     [](const Inputs& in) {
       require(in[1].toDouble() >= 0 && in[1].toDouble() <= 1);
       return unchanged(in);
     }},
    {"random_.from", [](const Inputs& in) { return integers_between(in, in[1].toInt(), in[2]); }},
    {"random_.to", [](const Inputs& in) { return integers_between(in, 0, in[1]); }},
};

}  // namespace
}  // namespace devicehub
