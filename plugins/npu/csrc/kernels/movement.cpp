// Filling, copying, joining and padding.
#include <algorithm>
#include <optional>

#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kMovable = kAll | kWideUnsigned;

const auto InplaceZero = aclnn<Ref>("InplaceZero", kAll | only(DH_UINT16));
const auto Cast = aclnn<In, OutDtype, Out>("Cast", kMovable);
const auto Cat = aclnn<InList, Int, Out>("Cat", kReals | kC64);
const auto Repeat = aclnn<In, Ints, Out>("Repeat", kMovable);
const auto Flip = aclnn<In, Ints, Out>("Flip", kAll);

// A dtype that CANN lacks, such as a float8, moves as the integer of its size.
Tensor as_bits(Value value) {
  Tensor tensor = value.tensor();
  if (facts(tensor.dtype).size) return tensor;
  int size = value.raw().tensor->item_size;
  tensor.dtype = size == 1 ? DH_UINT8 : size == 2 ? DH_INT16 : size == 4 ? DH_INT32 : DH_INT64;
  return tensor;
}

// CANN reads a complex number as 0 for a real dtype, and a tiny number or NaN as false.
Arg filler(const Tensor& tensor, Value number) {
  if (tensor.is(kBool)) return !number.equals(0);
  if (number.raw().kind == DH_COMPLEX && !tensor.is(kComplex)) return number.raw().complex_parts[0];
  return number;
}

Tensor as_signed(Tensor tensor) {
  if (!tensor.is(kWideUnsigned)) return tensor;
  int size = facts(tensor.dtype).size;
  tensor.dtype = size == 2 ? DH_INT16 : size == 4 ? DH_INT32 : DH_INT64;
  return tensor;
}

// An integer wraps to the same bits in the signed dtype, which CANN can fill.
void fill(Plan& plan, const Tensor& self, Value number) {
  bool whole =
      number.raw().kind == DH_INTEGER || number.raw().kind == DH_BOOLEAN || number.equals(0);
  plan.fill(whole ? as_signed(self) : self, filler(self, number));
}

void copy(Plan& plan, Value self, Value source) {
  if (source.is_number()) return fill(plan, self.tensor(), source);
  Tensor to = self.tensor(), from = source.tensor();
  if (to.dtype == from.dtype) return plan.copy(as_bits(self), as_bits(source));
  if (to.sizes == from.sizes) return plan.call(Cast, {from, to});
  plan.copy(to, from);
}

void zero(Plan& plan, Value self) {
  Tensor tensor = as_bits(self);
  tensor.is(InplaceZero->dtypes) ? plan.call(InplaceZero, {tensor})
                                 : plan.fill(as_signed(tensor), 0);
}

void fill_from_tensor(Plan& plan, Value self, Value value) {
  decline_if(value.is_tensor() && value.tensor().rank() != 0, "the value has dimensions");
  copy(plan, self, value);
}

// Complex numbers in double precision join as pairs of reals.
Tensor as_reals(Tensor tensor) {
  if (tensor.dtype != DH_COMPLEX128) return tensor;
  tensor.dtype = DH_FLOAT64;
  tensor.offset *= 2;
  for (int dim = 0; dim < tensor.rank(); ++dim) tensor.strides[dim] *= 2;
  tensor.sizes.push_back(2);
  tensor.strides.push_back(1);
  return tensor;
}

void cat(Plan& plan, Value tensors, int64_t dim) {
  Tensor out = plan.out();
  std::vector<Tensor> parts;
  parts.reserve(tensors.size());
  for (int index = 0; index < tensors.size(); ++index) {
    Tensor part = tensors[index].tensor();
    if (part.numel() != 0) parts.push_back(as_reals(part));
  }
  plan.call(Cat, {parts, out.axis(dim), as_reals(out)});
}

void repeat(Plan& plan, const Tensor& self, const Dims& repeats) {
  if (repeats.empty()) return plan.copy(plan.out(), self);
  plan.call(Repeat, {self, repeats, plan.out()});
}

void flip(Plan& plan, const Tensor& self, Value dims) {
  if (dims.size() == 0 || self.rank() == 0) return plan.copy(plan.out(), self);
  plan.call(Flip, {self, dims, plan.out()});
}

void eye(Plan& plan) {
  Tensor out = plan.out();
  plan.call_listed(plan.kernel.aclnn, {out.sizes[0], out.sizes[1], out});
}

// torch lets `out=` keep any shape with the right number of elements.
void sequence(Plan& plan, Value start, Value end, Value step) {
  Tensor out = plan.out();
  plan.call_listed(plan.kernel.aclnn, {start, end, step, out.reshaped({out.numel()})});
}

void pad_with_number(Plan& plan, const Tensor& self, Value padding, Value number) {
  plan.call_listed(plan.kernel.aclnn, {self, padding, filler(self, number), plan.out()});
}

// CANN's reflection and replication only add elements. Where torch's crop, the result is a part
// of what the other sides alone would give.
struct Cropping {
  Dims added;
  Tensor whole;
  Tensor part;
};

std::optional<Cropping> cropping(Plan& plan, const Tensor& padded, const Dims& padding) {
  if (std::ranges::min(padding) >= 0) return {};
  Dims added = padding, sizes = padded.sizes;
  for (int side = 0; side < padding.size(); ++side) {
    added[side] = std::max<int64_t>(padding[side], 0);
    sizes[-1 - side / 2] += added[side] - padding[side];
  }
  Tensor whole = plan.scratch(padded.dtype, sizes), part = whole;
  for (int side = 0; side < padding.size(); side += 2) {
    int dim = -1 - side / 2;
    part = part.narrowed(dim, added[side] - padding[side], padded.sizes[dim]);
  }
  return Cropping{added, whole, part};
}

void pad(Plan& plan, Value self, const Dims& padding) {
  auto crop = cropping(plan, plan.out(), padding);
  if (!crop) return in_schema_order(plan);
  plan.call_listed(plan.kernel.aclnn, {self, crop->added, crop->whole});
  plan.copy(plan.out(), crop->part);
}

void pad_backward(Plan& plan, const Tensor& grad_output, Value self, const Dims& padding) {
  auto crop = cropping(plan, grad_output, padding);
  if (!crop) return in_schema_order(plan);
  plan.fill(crop->whole, 0);
  plan.copy(crop->part, grad_output);
  plan.call_listed(plan.kernel.aclnn, {crop->whole, self, crop->added, plan.out()});
}

Kernels padding(const char* op, const char* backward_op, const char* name,
                const char* backward_name, int max_rank) {
  // In two dimensions, the gradient takes bfloat16 only with a padding of up to 7.
  Dtypes gradients = (kFloats | kComplex) & ~(max_rank == 4 ? kBf16 : 0);
  return {{op, "self padding", kStrided, pad,
           aclnn<In, Ints, Out>(name, kNumbers | kComplex, max_rank)},
          {backward_op, "grad_output self padding", kStrided, pad_backward,
           aclnn<In, In, Ints, Out>(backward_name, gradients, max_rank)}};
}

const auto Eye = aclnn<Int, Int, Out>("Eye", kCoreFloats | kIntegers | kBool, 2);

const Kernels paddings[] = {
    padding("aten::reflection_pad1d", "aten::reflection_pad1d_backward", "ReflectionPad1d",
            "ReflectionPad1dBackward", 3),
    padding("aten::reflection_pad2d", "aten::reflection_pad2d_backward", "ReflectionPad2d",
            "ReflectionPad2dBackward", 4),
    padding("aten::reflection_pad3d", "aten::reflection_pad3d_backward", "ReflectionPad3d",
            "ReflectionPad3dBackward", 5),
    padding("aten::replication_pad1d", "aten::replication_pad1d_backward", "ReplicationPad1d",
            "ReplicationPad1dBackward", 3),
    padding("aten::replication_pad2d", "aten::replication_pad2d_backward", "ReplicationPad2d",
            "ReplicationPad2dBackward", 4),
    padding("aten::replication_pad3d", "aten::replication_pad3d_backward", "ReplicationPad3d",
            "ReplicationPad3dBackward", 5),
};

const Kernels kernels{
    {"aten::copy_", "self src non_blocking", kPointwiseWithNumbers, copy},
    {"aten::zero_", "self", kStrided, zero},
    {"aten::fill_.Scalar", "self value", kStrided, fill, InplaceFillScalar},
    {"aten::fill_.Tensor", "self value", kPointwiseWithNumbers, fill_from_tensor},

    {"aten::arange.start_out", "start end step", kContiguous, sequence, Arange},
    {"aten::range.out", "start end step", kContiguous, sequence,
     aclnn<Scalar, Scalar, Scalar, Out>("Range", kFloats | kIndices)},
    {"aten::linspace.out", "start end steps", kContiguous, sequence,
     aclnn<Scalar, Scalar, Int, Out>("Linspace", kFloats | (kIntegers & ~kI64))},
    {"aten::eye.m_out", "n m", kStrided, eye, Eye},
    {"aten::eye.out", "n", kStrided, eye, Eye},

    {"aten::cat", "tensors dim", kStrided, cat},
    {"aten::repeat", "self repeats", kStrided, repeat},
    {"aten::flip", "self dims", kStrided, flip},
    {"aten::roll", "self shifts dims", kStrided,
     aclnn<In, Ints, Ints, Out>("Roll", kCoreFloats | kIntegers | kBool).since({9, 1}, kI16)},
    {"aten::tril", "self diagonal", kStrided, aclnn<In, Int, Out>("Tril", kReals | kWideUnsigned)},
    {"aten::triu", "self diagonal", kStrided, Triu},
    {"aten::constant_pad_nd", "self pad value", kStrided, pad_with_number,
     aclnn<In, Ints, Scalar, Out>("ConstantPadNd", kMovable)},
    {"aten::im2col", "self kernel_size dilation padding stride", kStrided,
     aclnn<In, Ints, Ints, Ints, Ints, Out>("Im2col", kCoreFloats, 4)},
    {"aten::col2im", "self output_size kernel_size dilation padding stride", kStrided,
     aclnn<In, Ints, Ints, Ints, Ints, Ints, Out>("Im2colBackward", kCoreFloats)},
};

}  // namespace
}  // namespace npu
