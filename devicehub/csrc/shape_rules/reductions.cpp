// Reductions, order statistics, and the matrix operators that are not structured.
#include <bitset>

#include "shape_rules/common.h"

namespace devicehub {
namespace {

constexpr size_t kMaxRank = 64;

// No dimension given means all of them.
c10::DimVector reduced(const at::Tensor& tensor, const c10::IValue& dims, bool keepdim) {
  std::bitset<kMaxRank> gone;
  require(tensor.dim() <= int64_t{kMaxRank});
  const auto given = dims.isNone()  ? c10::DimVector{}
                     : dims.isInt() ? c10::DimVector{dims.toInt()}
                                    : dims.toDimVector();
  for (int64_t dim : given) {
    dim = c10::maybe_wrap_dim(dim, tensor.dim());
    require(!gone[dim]);
    gone.set(dim);
  }
  c10::DimVector sizes;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const bool stays = !given.empty() && !gone[dim];
    if (stays || keepdim) sizes.push_back(stays ? tensor.size(dim) : 1);
  }
  return sizes;
}

at::ScalarType accumulated_dtype(const Inputs& in, size_t dtype) {
  if (in.given(dtype)) return in[dtype].toScalarType();
  return c10::isIntegralType(in.dtype(0), true) ? at::kLong : in.dtype(0);
}

void require_ordered(const Inputs& in) {
  require(!c10::isComplexType(in.dtype(0)) && in.tensor(0).numel() > 0);
}

Results extreme_of_all(const Inputs& in) {
  require_ordered(in);
  return Specs{contiguous_spec({}, in.dtype(0))};
}

Results values_and_indices(const Inputs& in, size_t dim) {
  require(!c10::isComplexType(in.dtype(0)) && in.dtype(0) != at::kBool);
  require(in.tensor(0).dim() == 0 || in.tensor(0).size(in[dim].toInt()) > 0);
  const auto sizes = reduced(in.tensor(0), in[dim], in[dim + 1].toBool());
  return Specs{contiguous_spec(sizes, in.dtype(0)), contiguous_spec(sizes, at::kLong)};
}

Spec spread(const Inputs& in) {
  require(c10::isFloatingType(in.dtype(0)) || c10::isComplexType(in.dtype(0)));
  return contiguous_spec(reduced(in.tensor(0), in[1], in[3].toBool()),
                         c10::toRealValueType(in.dtype(0)));
}

Results dot(const Inputs& in) {
  require_one_dtype(in, {0, 1});
  require(in.tensor(0).dim() == 1 && in.tensor(0).sizes() == in.tensor(1).sizes() &&
          in.dtype(0) != at::kBool);
  return Specs{contiguous_spec({}, in.dtype(0))};
}

Results addbmm(const Inputs& in) {
  require_one_dtype(in, {0, 1, 2});
  const at::Tensor &left = in.tensor(1), &right = in.tensor(2);
  require(left.dim() == 3 && right.dim() == 3 && left.size(0) == right.size(0) &&
          left.size(2) == right.size(1));
  const c10::DimVector sizes{left.size(1), right.size(2)};
  require(broadcasts_to(in.tensor(0).sizes(), sizes));
  return Specs{contiguous_spec(sizes, in.dtype(0))};
}

c10::DimVector common_batch(const at::Tensor& a, const at::Tensor& b) {
  require(a.dim() >= 2 && b.dim() >= 2);
  return at::infer_size_dimvector(a.sizes().slice(0, a.dim() - 2), b.sizes().slice(0, b.dim() - 2));
}

Results distances(const Inputs& in) {
  require_floating(in, 0);
  require_one_dtype(in, {0, 1});
  const at::Tensor &first = in.tensor(0), &second = in.tensor(1);
  c10::DimVector sizes = common_batch(first, second);
  require(first.size(-1) == second.size(-1) && in[2].toDouble() >= 0);
  sizes.append({first.size(-2), second.size(-2)});
  return Specs{contiguous_spec(sizes, in.dtype(0))};
}

// LAPACK leaves its results in column-major order.
Results solve_triangular(const Inputs& in) {
  require_one_dtype(in, {0, 1});
  const at::Tensor &a = in.tensor(0), &b = in.tensor(1);
  require(a.dim() >= 2 && b.dim() >= 2 && a.size(-1) == a.size(-2) &&
          a.size(-1) == b.size(in[3].toBool() ? -2 : -1));
  require(a.itemsize() >= 4 && !c10::isIntegralType(in.dtype(0), true));
  c10::DimVector sizes = common_batch(a, b);
  sizes.append({b.size(-1), b.size(-2)});
  Spec spec = contiguous_spec(sizes, in.dtype(0));
  std::swap(spec.sizes.end()[-1], spec.sizes.end()[-2]);
  std::swap(spec.strides.end()[-1], spec.strides.end()[-2]);
  return Specs{spec};
}

// The rules that use this only spare the commonest structured operators torch's own inference.
bool is_usual(const Inputs& in) {
  return c10::isFloatingType(in.dtype(0)) && in.tensor(0).numel() > 0;
}

Results usual_reduction(const Inputs& in) {
  if (!is_usual(in) || in.given(3)) return kUnknown;
  return Specs{contiguous_spec(reduced(in.tensor(0), in[1], in[2].toBool()), in.dtype(0))};
}

Results usual_softmax(const Inputs& in) {
  if (!is_usual(in) || in[2].toBool()) return kUnknown;
  wrapped_dim(in, 0, 1);
  return Specs{contiguous_like(in, 0)};
}

const Rules kReductions{
    {"sum.dim_IntList mean.dim", usual_reduction},
    {"_softmax _log_softmax", usual_softmax},
    {"max min", extreme_of_all},
    {"median nanmedian",
     [](const Inputs& in) {
       require(in.dtype(0) != at::kBool);
       return extreme_of_all(in);
     }},
    {"median.dim nanmedian.dim", [](const Inputs& in) { return values_and_indices(in, 1); }},
    {"kthvalue",
     [](const Inputs& in) {
       const int64_t length = in.tensor(0).dim() ? in.tensor(0).size(in[2].toInt()) : 1;
       require(in[1].toInt() >= 1 && in[1].toInt() <= length);
       return values_and_indices(in, 2);
     }},
    {"prod",
     [](const Inputs& in) -> Results {
       return Specs{contiguous_spec({}, accumulated_dtype(in, 1))};
     }},
    {"nansum",
     [](const Inputs& in) -> Results {
       require(!c10::isComplexType(in.dtype(0)));
       return Specs{
           contiguous_spec(reduced(in.tensor(0), in[1], in[2].toBool()), accumulated_dtype(in, 3))};
     }},
    {"logsumexp",
     [](const Inputs& in) -> Results {
       require(!in[1].toListRef().empty() || in.tensor(0).dim() == 0 || in[2].toBool());
       const bool integral = c10::isIntegralType(in.dtype(0), true);
       return Specs{
           contiguous_spec(reduced(in.tensor(0), in[1], in[2].toBool()),
                           integral ? c10::get_default_dtype_as_scalartype() : in.dtype(0))};
     }},
    {"var.correction std.correction",
     [](const Inputs& in) -> Results { return Specs{spread(in)}; }},
    {"var_mean.correction std_mean.correction",
     [](const Inputs& in) -> Results {
       const Spec spec = spread(in);
       return Specs{spec, contiguous_spec(spec.sizes, in.dtype(0))};
     }},
    {"histc",
     [](const Inputs& in) -> Results {
       require_floating(in, 0);
       const double low = in[2].toScalar().toDouble(), high = in[3].toScalar().toDouble();
       require(in[1].toInt() > 0 && low <= high && std::isfinite(low) && std::isfinite(high));
       return Specs{contiguous_spec({in[1].toInt()}, in.dtype(0))};
     }},

    {"dot vdot", dot},
    {"addbmm", addbmm},
    {"linalg_solve_triangular", solve_triangular},
    {"_cdist_forward", distances},
    {"_pdist_forward",
     [](const Inputs& in) -> Results {
       require_floating(in, 0);
       require(in.tensor(0).dim() == 2);
       const int64_t rows = in.tensor(0).size(0);
       return Specs{contiguous_spec({rows * (rows - 1) / 2}, in.dtype(0))};
     }},
};

}  // namespace
}  // namespace devicehub
