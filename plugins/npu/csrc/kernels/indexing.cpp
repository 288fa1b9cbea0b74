// Gathering and scattering by indices and masks.
#include "kernels/indexing.h"

namespace npu {
namespace {

const auto Index = aclnn<In, AuxList, Out>("Index", kReals);
const auto IndexPutImpl = aclnn<Ref, AuxList, In, Flag, Flag>("IndexPutImpl", kReals);
const auto IndexAdd = aclnn<In, Int, Aux, In, Scalar, Out>("IndexAdd", kReals);
const auto IndexCopy = aclnn<In, Int, Aux, In, Out>("IndexCopy", kAll);
const auto InplacePut = aclnn<Ref, Aux, In, Flag>("InplacePut", kAll);
const auto InplaceIndexFill =
    aclnn<Ref, Int, Aux, Scalar>("InplaceIndexFill", kCoreFloats | kIndices | kBool);
const auto Scatter = aclnn<In, Int, Aux, In, Int, Out>("Scatter", kAll);
const auto ScatterValue = aclnn<In, Int, Aux, Scalar, Int, Out>("ScatterValue", kAll);
const auto ScatterAdd = aclnn<In, Int, Aux, In, Out>("ScatterAdd", kAll);
const auto SearchSorted =
    aclnn<In, In, Flag, Flag, Aux, AuxOut>("SearchSorted", kIeeeFloats | kIntegers);

bool is_mask(const Tensor& index) { return index && index.is(kBool | kU8); }

// CANN marks a dimension that is taken whole by an empty tensor.
std::vector<Tensor> index_list(Plan& plan, const Tensor& self, Value indices) {
  std::vector<Tensor> list;
  size_t needed = 0;
  Dtypes dtypes = 0;
  for (int position = 0; position < indices.size(); ++position) {
    Tensor index = indices[position].tensor();
    decline_if(is_mask(index), "a mask has to become indices first");
    list.push_back(index ? index : plan.scratch(self.dtype, {0}));
    if (!index) continue;
    needed = list.size();
    dtypes |= only(index.dtype);
  }
  list.resize(needed);
  // CANN's kernels have one dtype for the whole list.
  for (Tensor& index : list) {
    if (dtypes == kIndices && index.numel() != 0) index = plan.as(DH_INT64, index);
  }
  return list;
}

void index(Plan& plan, const Tensor& self, Value indices) {
  plan.call(Index, {self, index_list(plan, self, indices), plan.out()});
}

void fill_where(Plan& plan, const Tensor& out, const Tensor& self, const Tensor& mask,
                Value value) {
  decline_if(mask.dtype != DH_BOOL, "the mask is not bool");
  mask.expanded(out.sizes);
  if (value.is_number() && self.is(InplaceMaskedFillScalar->dtypes) && out.is_same_view(self)) {
    return plan.call(InplaceMaskedFillScalar, {out, mask, value});
  }
  Tensor filler = value.is_number() ? plan.full(out.dtype, {}, value)
                                    : plan.as(out.dtype, value.tensor().reshaped({}));
  plan.call(SWhere, {mask, filler, self, out});
}

void masked_fill(Plan& plan, const Tensor& self, const Tensor& mask, Value value) {
  decline_if(value.is_tensor() && value.tensor().rank() != 0, "the value has dimensions");
  fill_where(plan, self, self, mask, value);
}

// The one index of `x[..., mask]`, shaped to broadcast over x; otherwise absent.
Tensor sole_mask(const Tensor& self, Value indices) {
  Tensor mask;
  int first = 0;
  for (int position = 0; position < indices.size(); ++position) {
    if (indices[position].is_none()) continue;
    if (mask) return {};
    mask = indices[position].tensor();
    first = position;
  }
  if (!mask || mask.dtype != DH_BOOL || first + mask.rank() > self.rank()) return {};
  for (int dim = 0; dim < mask.rank(); ++dim) {
    if (mask.sizes[dim] != self.sizes[first + dim]) return {};
  }
  while (first + mask.rank() < self.rank()) mask = mask.unsqueezed(-1);
  return mask;
}

void index_put(Plan& plan, const Tensor& self, Value indices, Value values, bool accumulate,
               bool unsafe) {
  bool one_value = values.is_number() || values.tensor().numel() == 1;
  if (Tensor mask = sole_mask(self, indices); mask && one_value && !accumulate) {
    return fill_where(plan, self, self, mask, values);
  }
  std::vector<Tensor> list = index_list(plan, self, indices);
  for (int position = 0; position < indices.size(); ++position) {
    if (Tensor index = indices[position].tensor(); index && index.numel() == 0) return;
  }
  plan.call(IndexPutImpl, {self, list, values, accumulate, unsafe});
}

// For the operators that overwrite their first input, whatever their output is.
Tensor copied_to_output(Plan& plan, const Tensor& self) {
  Tensor out = plan.out().at_least_1d();
  plan.copy(out, self.at_least_1d());
  return out;
}

void index_add(Plan& plan, const Tensor& self, Value dim, const Tensor& index, const Tensor& source,
               Value alpha) {
  Tensor out = copied_to_output(plan, self);
  if (source.numel() == 0) return;
  plan.call(IndexAdd, {out, dim, index.at_least_1d(), source.at_least_1d(), alpha, out});
}

// Along any axis but the first, CANN's copy and its put transpose the whole tensor there and back.
// A put that is given every leading axis writes in place.
void put_slices(Plan& plan, const Tensor& out, int axis, const Tensor& index,
                const Tensor& source) {
  int64_t outer = 1, length = out.sizes[axis], count = index.numel();
  for (int dim = 0; dim < axis; ++dim) outer *= out.sizes[dim];
  Tensor rows = plan.scratch(DH_INT64, {outer}), places = plan.scratch(DH_INT64, {count});
  plan.call(Arange, {0, outer, 1, rows});
  // A put would count a negative index from the end, where a copy must fail.
  Tensor negative = plan.scratch(DH_BOOL, {count});
  plan.copy(places, index.at_least_1d());
  plan.call(LtTensor, {places, 0, negative});
  plan.call(InplaceMaskedFillScalar, {places, negative, length});
  std::vector<Tensor> list{rows.unsqueezed(1).expanded({outer, count}),
                           places.unsqueezed(0).expanded({outer, count})};
  int64_t inner = out.numel() / outer / length;
  plan.call(IndexPutImpl, {out.reshaped({outer, length, inner}), list,
                           plan.contiguous(source).reshaped({outer, count, inner}), false, false});
}

void index_copy(Plan& plan, const Tensor& self, Value dim, const Tensor& index,
                const Tensor& source) {
  Tensor out = copied_to_output(plan, self);
  if (index.numel() == 0) return;
  constexpr int64_t kWorthMoreLaunches = 1 << 17;
  if (int axis = out.axis(dim.integer());
      axis > 0 && out.is_contiguous() && out.is(kCoreFloats | kI8 | kI32 | kBool) &&
      out.numel() > 4 * source.numel() + kWorthMoreLaunches && source.numel() > 0)
    return put_slices(plan, out, axis, index, source);
  plan.call(IndexCopy, {out, dim, index, source, out});
}

// CANN cannot accumulate in bfloat16.
void put(Plan& plan, const Tensor& self, const Tensor& index, const Tensor& source,
         bool accumulate) {
  dh_dtype dtype = accumulate && self.is(kBf16) ? DH_FLOAT32 : self.dtype;
  Tensor target = plan.as(dtype, self);
  plan.call(InplacePut, {target, index, plan.as(dtype, source), accumulate});
  plan.copy(self, target);
}

void index_fill(Plan& plan, const Tensor& self, Value dim, const Tensor& index, Value value) {
  if (index.numel() == 0) return;
  plan.call(InplaceIndexFill, {self.at_least_1d(), dim, index.at_least_1d(), value});
}

void scatter(Plan& plan, Tensor self, Value dim, Tensor index, Value given) {
  Tensor out = plan.out();
  if (index.numel() == 0) return plan.copy(out, self);
  Tensor source = given.is_tensor() ? given.tensor() : Tensor{};
  // CANN wants equal ranks, where torch lets no dimensions stand for one.
  if (self.rank() != index.rank() || (source && source.rank() != self.rank())) {
    for (Tensor* tensor : {&self, &index, &source, &out}) *tensor = tensor->at_least_1d();
  }
  // An index with a last stride of 0 would select a kernel that overwrites `self`.
  if (index.rank() > 1 && index.strides[-1] == 0)
    index = plan.contiguous(index).reshaped(index.sizes);
  Arg values = source ? Arg(source) : Arg(given);
  if (plan.kernel.aclnn == ScatterAdd)
    return plan.call(ScatterAdd, {self, dim, index, values, out});
  std::string_view reduce = plan.argument_count() > 4 ? plan.argument(4).text() : "";
  int mode = reduce.empty() ? 0 : reduce == "add" ? 1 : 2;
  plan.call_listed(plan.kernel.aclnn, {self, dim, index, values, mode, out});
}

void search(Plan& plan, const Tensor& sorted, Value values, bool right, const Tensor& sorter) {
  Tensor out = plan.out();
  // A number is compared in a dtype that holds both it and the sequence.
  dh_dtype dtype = sorted.dtype;
  if (values.is_tensor()) {
    decline_if(values.tensor().dtype != dtype, "the dtypes differ");
  } else if (sorted.is(kIntegers)) {
    dtype = values.raw().kind == DH_REAL ? DH_FLOAT64 : DH_INT64;
  }
  plan.call(SearchSorted,
            {plan.as(dtype, sorted), values, out.dtype == DH_INT32, right, sorter, out});
}

void searchsorted(Plan& plan, const Tensor& sorted, Value values, Value, bool right,
                  std::string_view side, const Tensor& sorter) {
  search(plan, sorted, values, right || side == "right", sorter);
}

void bucketize(Plan& plan, Value values, const Tensor& boundaries, Value, bool right) {
  search(plan, boundaries, values, right, {});
}

void embedding_backward(Plan& plan, const Tensor& grad_output) {
  grad_output.numel() == 0 ? plan.fill(plan.out(), 0) : in_schema_order(plan);
}

void repeat_indices(Plan& plan, const Tensor& repeats, Value total) {
  decline_if(total.is_none() || total.integer() <= 0 || repeats.rank() != 1 ||
                 repeats.numel() == 0 || !repeats.is(kIndices),
             "the size of the result has to be found first");
  plan.call_listed(plan.kernel.aclnn,
                   {repeats, total, plan.make_output(repeats.dtype, {total.integer()})});
}

constexpr const char* kSearchArguments = "sorted_sequence self out_int32 right side sorter";

const Kernels kernels{
    {"aten::index.Tensor", "self indices", kStrided, index},
    {"aten::index_select", "self dim index", kStrided,
     aclnn<In, Int, Aux, Out>("IndexSelect", kAll | kWideUnsigned)},
    {"aten::gather", "self dim index sparse_grad", kStrided, Gather},
    {"aten::take", "self index", kStrided, aclnn<In, Aux, Out>("Take", kAll | kWideUnsigned)},
    {"aten::repeat_interleave.Tensor", "repeats output_size", kOwnOutputs, repeat_indices,
     aclnn<In, Int, Out>("RepeatInterleaveTensor", kIndices, 1)},
    {"aten::embedding", "weight indices padding_idx scale_grad_by_freq sparse", kStrided,
     aclnn<In, Aux, Out>("Embedding", kAll, 2)},
    {"aten::embedding_dense_backward",
     "grad_output indices num_weights padding_idx scale_grad_by_freq", kStrided, embedding_backward,
     aclnn<In, Aux, Unsigned, Unsigned, Flag, Out>("EmbeddingDenseBackward", kCoreFloats)},
    {"aten::embedding_renorm_", "self indices max_norm norm_type", kStrided,
     aclnn<Ref, Aux, Double, Double>("EmbeddingRenorm", kCoreFloats, 2)},

    {"aten::_index_put_impl_", "self indices values accumulate unsafe",
     kStrided | DH_TAKES_HOST_SCALARS, index_put},
    {"aten::index_add", "self dim index source alpha", kInPlace, index_add},
    {"aten::index_copy", "self dim index source", kInPlace, index_copy},
    {"aten::index_fill_.int_Scalar", "self dim index value", kStrided, index_fill},
    {"aten::put_", "self index source accumulate", kStrided, put},
    {"aten::scatter.src", "self dim index src", kInPlace, scatter, Scatter},
    {"aten::scatter.reduce", "self dim index src reduce", kInPlace, scatter, Scatter},
    {"aten::scatter.value", "self dim index value", kInPlace, scatter, ScatterValue},
    {"aten::scatter.value_reduce", "self dim index value reduce", kInPlace, scatter, ScatterValue},
    {"aten::scatter_add", "self dim index src", kContiguous | DH_TAKES_IN_PLACE, scatter,
     ScatterAdd},

    {"aten::masked_fill_.Scalar", "self mask value", kPointwise, masked_fill},
    {"aten::masked_fill_.Tensor", "self mask value", kPointwiseWithNumbers, masked_fill},
    {"aten::masked_scatter_", "self mask source", kStrided,
     aclnn<Ref, Aux, In>("InplaceMaskedScatter", kReals)},

    {"aten::searchsorted.Tensor", kSearchArguments, kStrided, searchsorted},
    {"aten::searchsorted.Scalar", kSearchArguments, kStrided, searchsorted},
    {"aten::bucketize.Tensor", "self boundaries out_int32 right", kStrided, bucketize},
    {"aten::bucketize.Scalar", "self boundaries out_int32 right", kStrided, bucketize},
};

}  // namespace
}  // namespace npu
