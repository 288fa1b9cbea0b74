// Gathering and scattering.
#include <ATen/ops/_embedding_bag.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/embedding_renorm.h>
#include <ATen/ops/tensor.h>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

// A member of shape [0] stands for an axis that is not indexed.
c10::List<std::optional<Tensor>> indexList(List indices) {
  c10::List<std::optional<Tensor>> list;
  for (In index : indices) {
    list.push_back(index.dim() == 1 && index.numel() == 0 ? std::nullopt : std::optional(index));
  }
  return list;
}

void suitsScatterNd(const Call& call) {
  const Shape &x = call.tensor(0).shape, &indices = call.tensor(1).shape;
  agree::inDtype<0, 2>(call);
  require(call.tensor(0).dtype != kInt32 || settings.cann >= kCann90, kRefused,
          "it updates int32 since CANN 9.0");
  require(!indices.empty() && indices.back() <= std::ssize(x), byTiling(call), indices,
          " cannot hold indices into ", x);
  Shape updates(indices.begin(), indices.end() - 1);
  updates.insert(updates.end(), x.begin() + indices.back(), x.end());
  agree::withShape(call, {2}, updates);
}

Text reductionName(int64_t code, int64_t most) {
  require(1 <= code && code <= most, kRefused, "there is no reduction ", code);
  return std::array{"sum", "prod", "amax", "amin", "mean"}[code - 1];
}

// For the operators that update their first input where it lies, and then copy it to the output.
Tensor alsoInInput(In x, In result) {
  if (x.is_contiguous() && x.data_ptr() != result.data_ptr()) x.copy_(result);
  return result;
}

// What to change in place to get the result, so that a few rows do not cost a copy of all of them.
Tensor toUpdate(In x, In out) {
  const bool same = x.data_ptr() == out.data_ptr() && x.dtype() == out.dtype() &&
                    x.sizes() == out.sizes() && x.strides() == out.strides();
  return same ? out : x.clone();
}

// An index that is expanded along its last axis moves whole rows, by a kernel of its own.
bool scattersRows(Ints strides, int64_t axis, int64_t reduce) {
  const int64_t rank = strides.size();
  return reduce != 2 && (rank == 2 || rank == 3) && axis != rank - 1 && strides[0] != 0 &&
         strides[rank - 2] == 1 && strides[rank - 1] == 0;
}

Tensor scatter(In x, int64_t dim, In index, In source, int64_t reduce, In out) {
  const Tensor result = toUpdate(x, out);
  reduce == 0 ? result.scatter_(dim, wide(index), source)
              : result.scatter_reduce_(dim, wide(index), source, reductionName(reduce, 2));
  const Dtype dtype = x.scalar_type();
  const bool in_place = (dtype == at::kFloat || dtype == at::kInt || dtype == at::kChar) &&
                        scattersRows(index.strides(), at::maybe_wrap_dim(dim, x.dim()), reduce);
  return in_place ? alsoInInput(x, result) : result;
}

// Unlike torch, CANN does not let a tensor of no dimensions stand for one of one.
void scatterRanks(const Call& call) {
  if (call.tensor(2).numel() == 0) return;
  for (const Layout& tensor : call.tensors) {
    require(tensor.rank() == call.tensors[0].rank(), kRefused, "shapes ", call.tensors[0].shape,
            " and ", tensor.shape, " differ in rank");
  }
}

constexpr Limits kScatters = takes({STANDARD, INDEX, STANDARD}).check(scatterRanks).once();

// A kernel has one dtype for the whole list.
void indicesOfOneWidth(const Call& call) {
  Dtypes seen = 0;
  for (const int member : call.arguments[1].tensors) {
    if (call.tensors[member].numel()) seen |= only(call.tensors[member].dtype);
  }
  require((seen & INDEX) != INDEX, kRefused,
          "the indices must have one dtype: a card would read them as if they had");
}

// The AI cores take integers of one shape, for adjacent axes. Gives the first of those axes.
std::optional<size_t> firstAxisOnCores(const Call& call) {
  const auto& members = call.arguments[1].tensors;
  const auto given = [&](int member) { return call.tensors[member].numel() > 0; };
  const auto first = std::ranges::find_if(members, given);
  const bool suits = std::all_of(first, members.end(), [&](int member) {
    const Layout& index = call.tensors[member];
    return index.dtype != kBool && index.shape == call.tensors[*first].shape;
  });
  return suits ? std::optional<size_t>(first - members.begin()) : std::nullopt;
}

bool indexesOnAiCpu(const Call& call) { return !firstAxisOnCores(call); }

// Only a call that works on a cast, dense or transposed copy avoids a last copy onto itself.
bool indexPutsOnce(const Call& call) {
  const Layout& x = call.tensors[0];
  const auto first_axis = firstAxisOnCores(call);
  if (!first_axis) return true;
  const size_t indexed = std::min(call.arguments[1].tensors.size(), x.shape.size());
  const bool cast = call.arguments[3].word.integer && only(x.dtype) & (F16 | BF16 | BOOL);
  const bool transposed =
      *first_axis > 0 && product(Shape(x.shape.begin() + indexed, x.shape.end())) < 1024;
  return x.contiguous() && !cast && !transposed;
}

bool indexAddsOnce(const Call& call) {
  const Layout& x = call.tensors[0];
  return x.contiguous() && (x.dtype != kBFloat16 || call.arguments[1].word.integer == 0);
}

bool indexCopiesOnce(const Call& call) {
  return call.tensors[0].contiguous() && axisArgument(call, 1) == 0;
}

void putsWithoutAddingBfloat16(const Call& call) {
  require(call.tensors[0].dtype != kBFloat16 || !call.arguments[3].word.integer, kRefused,
          "it cannot accumulate in BFLOAT16");
}

bool putsOnAiCpu(const Call& call) {
  const Dtypes replacing = FLOATS | BOOL | I64 | I8 | (settings.cann < kCann90 ? 0 : I32 | I16);
  const Dtypes adding = F16 | F32 | I32 | BOOL;
  return !(only(call.tensors[0].dtype) & (call.arguments[3].word.integer ? adding : replacing));
}

constexpr Limits takesRows(Dtypes dtypes) {
  return moves({dtypes, INDEX, dtypes}).aiCpu(F64 | COMPLEX);
}

Tensor gatherRows(In x, int64_t dim, In index) {
  Shape shape = x.sizes().vec();
  const auto axis = shape.erase(shape.begin() + at::maybe_wrap_dim(dim, x.dim(), false));
  shape.insert(axis, index.sizes().begin(), index.sizes().end());
  return x.index_select(dim, index.flatten()).view(shape);
}

// The callers of EmbeddingBag size its side outputs by rules of their own, and may leave them
// empty.
Tensor fitted(In value, In out) {
  if (out.numel() == 0 || value.numel() == 0) return {};
  return value.dim() == 1 && value.numel() > out.numel() ? value.narrow(0, 0, out.numel()) : value;
}

}  // namespace

ACLNN(Index,
      moves({REALS | BOOL, INDEX | BOOL, REALS | BOOL})
          .check(agree::inDtype<0, 2>)
          .check(indicesOfOneWidth)
          .aiCpu(F64 | I16)
          .once(indexesOnAiCpu),
      [](In x, List indices, Out) { return x.index(indexList(indices)); });
// The AI cores take int64 and uint8 only in the smallest calls.
ACLNN(IndexPutImpl,
      moves({REALS | BOOL, INDEX | BOOL, REALS | BOOL})
          .check(agree::inDtype<0, 2>)
          .check(indicesOfOneWidth)
          .aiCpu(F64 | I16 | I64 | U8)
          .once(indexPutsOnce),
      [](InOut x, List indices, In values, bool accumulate, bool) {
        // With nothing but empty indices, there is nothing to put.
        if (std::ranges::none_of(indices, &Tensor::numel)) return;
        x.index_put_(indexList(indices), values, accumulate);
      });
ACLNN(IndexSelect, takesRows(STANDARD | WIDE_UINTS).check(agree::inDtype<0, 3>),
      [](In x, int64_t dim, In index, Out) { return x.index_select(dim, index); });
ACLNN(Gather,
      moves({REALS | WIDE_UINTS | BOOL, INDEX, REALS | WIDE_UINTS | BOOL})
          .check(agree::inDtype<0, 3>)
          .aiCpu(F64 | BOOL),
      [](In x, int64_t dim, In index, Out) { return x.gather(dim, wide(index)); });
ACLNN(GatherV2, moves({STANDARD, INDEX, STANDARD}),
      [](In x, int64_t dim, In index, Out) { return gatherRows(x, dim, index); });
ACLNN(Take, takesRows(STANDARD | WIDE_UINTS).check(agree::inDtype<0, 2>),
      [](In x, In index, Out) { return x.take(wide(index)); });
ACLNN(InplacePut,
      moves({STANDARD, INDEX, STANDARD})
          .check(agree::inDtype<0, 2>)
          .check(putsWithoutAddingBfloat16)
          .once(putsOnAiCpu),
      [](InOut x, In index, In source, bool accumulate) {
        x.put_(wide(index), source, accumulate);
      });
ACLNN(IndexAdd,
      takes({REALS | BOOL, INDEX, REALS | BOOL})
          .check(agree::inDtype<0, 3, 5>)
          .aiCpu(F64 | I64 | BYTES | BOOL)
          .once(indexAddsOnce),
      [](In x, int64_t dim, In index, In source, Scalar alpha, Out out) {
        return alsoInInput(x, toUpdate(x, out).index_add_(dim, index, source, alpha));
      });
ACLNN_TWINS(IndexCopy,
            moves({STANDARD, INDEX, STANDARD})
                .check(agree::inDtype<0, 3>)
                .aiCpu(STANDARD & ~(FLOATS | INDEX))
                .once(indexCopiesOnce),
            [](In x, int64_t dim, In index, In source, Out out) {
              const Tensor result = toUpdate(x, out).index_copy_(dim, wide(index), source);
              // Along any other axis it works on a transposed copy.
              return at::maybe_wrap_dim(dim, x.dim()) == 0 ? alsoInInput(x, result) : result;
            });
ACLNN_TWINS(IndexFill, moves({FLOATS | INDEX | BOOL, INDEX, FLOATS | INDEX | BOOL}),
            [](In x, int64_t dim, In index, Scalar value, Out) {
              return x.index_fill(dim, wide(index), value);
            });
ACLNN_TWINS(IndexFillTensor, moves({FLOATS | INDEX | BOOL}),
            [](In x, int64_t dim, Ints index, Scalar value, Out) {
              return x.index_fill(dim, at::tensor(index), value);
            });
ACLNN_TWINS(Scatter, kScatters.check(agree::inDtype<0, 3>),
            [](In x, int64_t dim, In index, In source, int64_t reduce, Out out) {
              return scatter(x, dim, index, source, reduce, out);
            });
ACLNN_TWINS(ScatterValue, kScatters,
            [](In x, int64_t dim, In index, Scalar value, int64_t reduce, Out out) {
              return scatter(x, dim, index, wrap(value).to(x.dtype()).expand_as(index), reduce,
                             out);
            });
ACLNN(ScatterAdd, kScatters.check(agree::inDtype<0, 3, 4>),
      [](In x, int64_t dim, In index, In source, Out out) {
        return scatter(x, dim, index, source, 1, out);
      });
ACLNN_TWINS(ScatterReduce, takes({F32, INDEX, F32}).inPlace(STANDARD),
            [](In x, int64_t dim, In index, In source, int64_t reduce, bool with_self, Out) {
              return x.scatter_reduce(dim, wide(index), source, reductionName(reduce, 5),
                                      with_self);
            });
// A negative index does not count from the end: vllm-ascend gives -1 to rows of padding.
ACLNN(ScatterNdUpdate,
      moves({FLOATS | INDEX | I8 | I16 | BOOL, INDEX, FLOATS | INDEX | I8 | I16 | BOOL})
          .since(kCann90, I16)
          .check(suitsScatterNd),
      [](InOut x, In indices, In updates) {
        const Tensor used = (indices >= 0).all(-1);
        if (indices.numel() == 0 || !used.any().item<bool>()) return;
        x.index_put_(indexList(indices.index({used}).unbind(-1)), updates.index({used}));
      });
ACLNN(InplaceMaskedFillScalar, pointwise({FLOATS | INDEX | I8 | BOOL, BOOL}),
      [](InOut x, In mask, Scalar value) {
        x.masked_fill_(mask.to(at::kBool), wrap(value).to(x.dtype()));
      });
ACLNN(InplaceMaskedFillTensor,
      moves({FLOATS | INDEX | I8 | BOOL, BOOL, FLOATS | INDEX | I8 | BOOL}),
      [](InOut x, In mask, In value) {
        x.masked_fill_(mask.to(at::kBool), value.reshape({}).to(x.dtype()));
      });
ACLNN(InplaceMaskedScatter,
      moves({REALS | BOOL, U8 | BOOL, REALS | BOOL}).check(agree::inDtype<0, 2>).aiCpu(F64 | BOOL),
      [](InOut x, In mask, In source) { x.masked_scatter_(mask.to(at::kBool), source); });
ACLNN(MaskedSelect, moves({REALS | BOOL, U8 | BOOL, REALS | BOOL}).dense({2}),
      [](In x, In mask, Sized) { return x.masked_select(mask.to(at::kBool)); });
ACLNN(Nonzero, moves({REALS | BOOL, I64}).dense({1}), [](In x, Sized) { return x.nonzero(); });
ACLNN(NonzeroV2, moves({REALS | WIDE_UINTS | BOOL, I64}),
      [](In x, Sized) { return x.nonzero().t(); });

ACLNN(Embedding, takesRows(STANDARD).rank(0, 2).check(agree::inDtype<0, 2>),
      [](In weight, In index, Out) { return gatherRows(weight, 0, index); });
ACLNN(EmbeddingDenseBackward, takes({FLOATS, INTS | F32 | F16 | F64 | BOOL, FLOATS}),
      [](In grad, In index, uint64_t rows, uint64_t padding, bool by_frequency, Out) {
        return at::embedding_dense_backward(grad, wide(index), rows, padding, by_frequency);
      });
ACLNN(EmbeddingRenorm, takes({FLOATS, INDEX}).rank(2, 2).once(),
      [](InOut weight, In index, double limit, double p) {
        at::embedding_renorm_(weight, index, limit, p);
      });
ACLNN(EmbeddingBag, takes({FLOATS, INDEX, INDEX, FLOATS, FLOATS, INDEX}).rank(0, 2),
      [](In weight, In index, In offsets, bool by_frequency, int64_t mode, bool sparse, Opt weights,
         bool with_last, int64_t padding, Out, Out bag_of, Out sizes, Out largest) {
        const auto all = at::_embedding_bag(weight, wide(index), wide(offsets), by_frequency, mode,
                                            sparse, weights, with_last, padding);
        return std::tuple(std::get<0>(all), fitted(std::get<1>(all), bag_of),
                          fitted(std::get<2>(all), sizes), fitted(std::get<3>(all), largest));
      });

}  // namespace emulator
