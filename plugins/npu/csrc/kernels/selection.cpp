// Operators whose output size depends on the data. Each allocates for the most that it can find,
// and shrinks the output to the shape that CANN reports.
#include <algorithm>

#include "kernel.h"

namespace npu {
namespace {

const auto Nonzero = aclnn<In, AuxOut>("Nonzero", kReals);
const auto MaskedSelect = aclnn<In, Aux, Out>("MaskedSelect", kReals);
const auto Unique2 = aclnn<In, Flag, Flag, Flag, Out, AuxOut, AuxOut>("Unique2", kReals);
const auto UniqueConsecutive =
    aclnn<In, Flag, Flag, Int, Out, AuxOut, AuxOut>("UniqueConsecutive", kAll);
const auto UniqueDim = aclnn<In, Flag, Flag, Int, Out, AuxOut, AuxOut>("UniqueDim", kReals);

// aclnnUniqueConsecutive's number for "no dimension".
constexpr int64_t kFlattened = 1000;

void nonzero(Plan& plan, const Tensor& self) {
  decline_if(self.rank() == 0, "CANN gives a tensor of no dimensions one column");
  Tensor out = plan.make_output(DH_INT64, {self.numel(), self.rank()});
  if (self.numel() == 0) return;
  plan.call(Nonzero, {self, out});
  plan.shrink(out, out);
}

Dims broadcast(Dims first, Dims second) {
  if (first.size() < second.size()) std::swap(first, second);
  for (int dim = -second.size(); dim < 0; ++dim) {
    if (first[dim] == 1) first[dim] = second[dim];
  }
  return first;
}

void masked_select(Plan& plan, const Tensor& self, const Tensor& mask) {
  decline_if(mask.dtype != DH_BOOL, "the mask is not bool");
  Dims sizes = broadcast(self.sizes, mask.sizes);
  Tensor values = self.expanded(sizes).at_least_1d(), chosen = mask.expanded(sizes).at_least_1d();
  Tensor out = plan.make_output(self.dtype, {sizes.product()});
  if (out.numel() == 0) return;
  plan.call(MaskedSelect, {values, chosen, out});
  plan.shrink(out, out);
}

struct Uniques {
  Tensor values, inverse, counts;
};

// torch returns an empty tensor for what the caller did not ask for.
Uniques make_uniques(Plan& plan, const Tensor& self, const Dims& value_sizes,
                     const Dims& inverse_sizes, bool inverse, bool counts) {
  return {plan.make_output(self.dtype, value_sizes),
          plan.make_output(DH_INT64, inverse ? inverse_sizes : Dims{0}),
          plan.make_output(DH_INT64, {counts ? inverse_sizes.product() : 0})};
}

void unique(Plan& plan, const Tensor& self, Value, bool with_inverse, bool with_counts) {
  auto [values, inverse, counts] =
      make_uniques(plan, self, {self.numel()}, self.sizes, with_inverse, with_counts);
  if (self.numel() == 0) return;
  // CANN counts by way of the inverse.
  if (with_counts && !with_inverse) inverse = plan.scratch(DH_INT64, self.sizes);
  plan.call(Unique2, {self, true, with_inverse, with_counts, values, inverse, counts});
  plan.shrink(values, values);
  if (with_counts) plan.shrink(counts, values);
}

void check_dim(const Tensor& self, int64_t dim) {
  decline_if(dim < -self.rank() || dim >= self.rank(), "the dimension is out of range");
  decline_if(self.numel() == 0, "the tensor is empty");
}

// Along a dimension, torch's CPU kernels always give the inverse and the counts.
Uniques make_uniques_along(Plan& plan, const Tensor& self, int64_t dim) {
  check_dim(self, dim);
  return make_uniques(plan, self, self.sizes, {self.sizes[dim]}, true, true);
}

void unique_along(Plan& plan, const Tensor& self, int64_t dim) {
  auto [values, inverse, counts] = make_uniques_along(plan, self, dim);
  plan.call(UniqueDim, {self, true, true, dim, values, inverse, counts});
  plan.shrink(values, values);
  plan.shrink(counts, counts);
}

void consecutive_along(Plan& plan, const Tensor& self, int64_t dim) {
  auto [values, inverse, counts] = make_uniques_along(plan, self, dim);
  plan.call(UniqueConsecutive, {self, true, true, dim, values, inverse, counts});
  plan.shrink(values, values);
  plan.shrink(counts, counts);
}

void consecutive(Plan& plan, const Tensor& self, bool with_inverse, bool with_counts, Value dim) {
  bool flat = dim.is_none() || (dim.integer() == 0 && self.rank() == 1);
  if (!flat) return consecutive_along(plan, self, dim.integer());
  auto [values, inverse, counts] =
      make_uniques(plan, self, {self.numel()}, self.sizes, with_inverse, with_counts);
  if (self.numel() == 0) return;
  plan.call(UniqueConsecutive,
            {self, with_inverse, with_counts, kFlattened, values, inverse, counts});
  plan.shrink(values, values);
  if (with_counts) plan.shrink(counts, counts);
}

const Kernels kernels{
    {"aten::nonzero", "self", kOwnOutputs, nonzero},
    {"aten::masked_select", "self mask", kOwnOutputs, masked_select},
    {"aten::_unique2", "self sorted return_inverse return_counts", kOwnOutputs, unique},
    {"aten::unique_dim", "self dim sorted return_inverse return_counts", kOwnOutputs, unique_along},
    {"aten::unique_consecutive", "self return_inverse return_counts dim", kOwnOutputs, consecutive},
    {"aten::unique_dim_consecutive", "self dim return_inverse return_counts", kOwnOutputs,
     consecutive_along},
};

}  // namespace
}  // namespace npu
