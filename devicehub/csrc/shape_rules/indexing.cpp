// Gathering, scattering, searching and rearranging.
#include <bitset>

#include "shape_rules/common.h"

namespace devicehub {
namespace {

void require_indices(const Inputs& in, size_t index) {
  require(in.dtype(index) == at::kLong || in.dtype(index) == at::kInt);
}

Results index_select(const Inputs& in) {
  require_indices(in, 2);
  const at::Tensor &self = in.tensor(0), &index = in.tensor(2);
  const int64_t dim = wrapped_dim(in, 0, 1);
  require(index.dim() <= 1);
  require(self.dim() == 0 ? index.numel() == 1 : self.size(dim) > 0 || index.numel() == 0);
  c10::DimVector sizes(self.sizes());
  if (self.dim() > 0) sizes[dim] = index.numel();
  return Specs{contiguous_spec(sizes, in.dtype(0))};
}

Results embedding(const Inputs& in) {
  require_indices(in, 1);
  require(in.tensor(0).dim() == 2 && (in.tensor(0).size(0) > 0 || in.tensor(1).numel() == 0));
  c10::DimVector sizes(in.tensor(1).sizes());
  sizes.push_back(in.tensor(0).size(1));
  return Specs{contiguous_spec(sizes, in.dtype(0))};
}

Results embedding_backward(const Inputs& in) {
  require_indices(in, 1);
  const at::Tensor& grad = in.tensor(0);
  require(grad.dim() > 0 && grad.numel() == in.tensor(1).numel() * grad.size(-1));
  return Specs{contiguous_spec({in[2].toInt(), grad.size(-1)}, in.dtype(0))};
}

// Inputs `sorted` and `values`, then out_int32.
Results search(const Inputs& in, size_t sorted, size_t values) {
  const at::Tensor& sequence = in.tensor(sorted);
  const c10::IntArrayRef sizes =
      in[values].isTensor() ? in.tensor(values).sizes() : c10::IntArrayRef{};
  const auto leading = [](c10::IntArrayRef all) { return all.slice(0, all.size() - 1); };
  require(sequence.dim() == 1 || (sequence.dim() > 1 && sequence.dim() == std::ssize(sizes) &&
                                  leading(sequence.sizes()) == leading(sizes)));
  require(!sequence.is_complex() && sequence.scalar_type() != at::kBool);
  return Specs{contiguous_spec(sizes, in[2].toBool() ? at::kInt : at::kLong)};
}

Results searchsorted(const Inputs& in) {
  if (in.given(4)) {
    const std::string& side = in[4].toStringRef();
    require(side == "right" || (side == "left" && !in[3].toBool()));
  }
  require(!in.given(5) ||
          (in.dtype(5) == at::kLong && in.tensor(5).sizes() == in.tensor(0).sizes()));
  return search(in, 0, 1);
}

Results flip(const Inputs& in) {
  std::bitset<64> seen;
  for (int64_t dim : in[1].toDimVector()) {
    dim = c10::maybe_wrap_dim(dim, in.tensor(0).dim());
    require(dim < 64 && !seen[dim]);
    seen.set(dim);
  }
  return Specs{dense_like(in.tensor(0), in.dtype(0))};
}

Results repeat(const Inputs& in) {
  const auto sizes = in.tensor(0).sizes();
  c10::DimVector shape = in[1].toDimVector();
  require(shape.size() >= sizes.size() &&
          std::ranges::all_of(shape, [](int64_t n) { return n >= 0; }));
  for (size_t i = 1; i <= sizes.size(); ++i)
    require(!__builtin_mul_overflow(shape.end()[-i], sizes.end()[-i], &shape.end()[-i]));
  return Specs{contiguous_spec(shape, in.dtype(0))};
}

Results roll(const Inputs& in) {
  const auto shifts = in[1].toDimVector(), dims = in[2].toDimVector();
  require(!shifts.empty() && shifts.size() == std::max<size_t>(dims.size(), 1));
  for (int64_t dim : dims) in.tensor(0).size(dim);
  if (dims.empty()) return Specs{contiguous_like(in, 0)};
  return Specs{in_memory_format_of(in.tensor(0), in.tensor(0).sizes())};
}

Results masked_fill(const Inputs& in) {
  require(in.dtype(1) == at::kBool && broadcasts_to(in.tensor(1).sizes(), in.tensor(0).sizes()));
  require(!in[2].isTensor() ||
          (in.tensor(2).dim() == 0 && (!in.tensor(2).is_complex() || in.tensor(0).is_complex())));
  require_fits(in[2], in.dtype(0));
  return unchanged(in);
}

Results put(const Inputs& in) {
  require_one_dtype(in, {0, 2});
  require(in.dtype(1) == at::kLong && in.tensor(1).numel() == in.tensor(2).numel() &&
          (in.tensor(0).numel() > 0 || in.tensor(1).numel() == 0));
  return unchanged(in);
}

// With a mask among the indices, the shape that the values must fit depends on data.
Results index_put(const Inputs& in) {
  const at::Tensor &self = in.tensor(0), &values = in.tensor(2);
  const auto indices = in[1].toListRef();
  require_one_dtype(in, {0, 2});
  require(std::ssize(indices) <= self.dim());
  c10::DimVector picked, kept;
  int64_t first = -1, last = -1, count = 0;
  for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
    if (!indices[dim].isTensor() || !indices[dim].toTensor().defined()) continue;
    const at::Tensor& index = indices[dim].toTensor();
    if (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte) return unchanged(in);
    require(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
    require(dim < self.dim() && (self.size(dim) > 0 || index.numel() == 0));
    picked = at::infer_size_dimvector(picked, index.sizes());
    if (count++ == 0) first = dim;
    last = dim;
  }
  require(count > 0);
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    const bool indexed =
        dim <= last && indices[dim].isTensor() && indices[dim].toTensor().defined();
    if (!indexed) kept.push_back(self.size(dim));
  }
  // Indices side by side keep their place; others move to the front.
  kept.insert(kept.begin() + (last - first + 1 == count ? first : 0), picked.begin(), picked.end());
  require(broadcasts_to(values.sizes(), kept));
  return unchanged(in);
}

const Rules kIndexing{
    {"_index_put_impl_", index_put},
    {"index_select", index_select},
    {"take",
     [](const Inputs& in) -> Results {
       require(in.dtype(1) == at::kLong && (in.tensor(0).numel() > 0 || in.tensor(1).numel() == 0));
       return Specs{contiguous_spec(in.tensor(1).sizes(), in.dtype(0))};
     }},
    {"embedding", embedding},
    {"embedding_dense_backward", embedding_backward},
    {"searchsorted.Tensor searchsorted.Scalar", searchsorted},
    {"bucketize.Tensor bucketize.Scalar",
     [](const Inputs& in) {
       require(in.tensor(1).dim() == 1);
       return search(in, 1, 0);
     }},
    // torch's own check gives it the shape [0], and leaves the true one to the CPU's kernel.
    {"isin.Scalar_Tensor",
     [](const Inputs& in) -> Results {
       require(!in.tensor(1).is_complex() && in.dtype(1) != at::kBool && !in[0].isBool() &&
               !in[0].isComplexDouble());
       return Specs{contiguous_spec({}, at::kBool)};
     }},
    {"flip", flip},
    {"repeat", repeat},
    {"roll", roll},

    {"fill_.Scalar",
     [](const Inputs& in) {
       // A single half-precision element just becomes infinite.
       if (in.tensor(0).numel() > 1 || !at::isReducedFloatingType(in.dtype(0)))
         require_fits(in[1], in.dtype(0));
       return unchanged(in);
     }},
    {"masked_fill_.Scalar masked_fill_.Tensor", masked_fill},
    {"masked_scatter_",
     [](const Inputs& in) {
       require_one_dtype(in, {0, 2});
       require(in.dtype(1) == at::kBool &&
               broadcasts_to(in.tensor(1).sizes(), in.tensor(0).sizes()));
       return unchanged(in);
     }},
    {"index_fill_.int_Scalar",
     [](const Inputs& in) {
       wrapped_dim(in, 0, 1);
       require(in.dtype(2) == at::kLong && in.tensor(2).dim() <= 1);
       require_fits(in[3], in.dtype(0));
       return unchanged(in);
     }},
    {"put_", put},
};

}  // namespace
}  // namespace devicehub
