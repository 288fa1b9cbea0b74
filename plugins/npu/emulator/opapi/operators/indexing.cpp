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

Text reductionName(int64_t code, int64_t most) {
  require(1 <= code && code <= most, kRefused, "there is no reduction ", code);
  return std::array{"sum", "prod", "amax", "amin", "mean"}[code - 1];
}

Tensor scatter(In x, int64_t dim, In index, In source, int64_t reduce) {
  if (reduce == 0) return x.scatter(dim, wide(index), source);
  return x.scatter_reduce(dim, wide(index), source, reductionName(reduce, 2));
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

ACLNN(Index, moves({REALS | BOOL, INDEX | BOOL, REALS | BOOL}),
      [](In x, List indices, Out) { return x.index(indexList(indices)); });
ACLNN(IndexPutImpl, moves({REALS | BOOL, INDEX | BOOL, REALS | BOOL}),
      [](InOut x, List indices, In values, bool accumulate, bool) {
        // With nothing but empty indices, there is nothing to put.
        if (std::ranges::none_of(indices, &Tensor::numel)) return;
        x.index_put_(indexList(indices), values, accumulate);
      });
ACLNN(IndexSelect, moves({STANDARD | WIDE_UINTS, INDEX, STANDARD | WIDE_UINTS}),
      [](In x, int64_t dim, In index, Out) { return x.index_select(dim, index); });
ACLNN(Gather, moves({REALS | WIDE_UINTS | BOOL, INDEX, REALS | WIDE_UINTS | BOOL}),
      [](In x, int64_t dim, In index, Out) { return x.gather(dim, wide(index)); });
ACLNN(GatherV2, moves({STANDARD, INDEX, STANDARD}),
      [](In x, int64_t dim, In index, Out) { return gatherRows(x, dim, index); });
ACLNN(Take, moves({STANDARD | WIDE_UINTS, INDEX, STANDARD | WIDE_UINTS}),
      [](In x, In index, Out) { return x.take(wide(index)); });
ACLNN(InplacePut, moves({STANDARD, INDEX, STANDARD}),
      [](InOut x, In index, In source, bool accumulate) {
        x.put_(wide(index), source, accumulate);
      });
ACLNN(IndexAdd, takes({REALS | BOOL, INDEX, REALS | BOOL}),
      [](In x, int64_t dim, In index, In source, Scalar alpha, Out) {
        return x.index_add(dim, index, source, alpha);
      });
ACLNN_TWINS(IndexCopy, moves({STANDARD, INDEX, STANDARD}),
            [](In x, int64_t dim, In index, In source, Out) {
              return x.index_copy(dim, wide(index), source);
            });
ACLNN_TWINS(IndexFill, moves({FLOATS | INDEX | BOOL, INDEX, FLOATS | INDEX | BOOL}),
            [](In x, int64_t dim, In index, Scalar value, Out) {
              return x.index_fill(dim, wide(index), value);
            });
ACLNN_TWINS(IndexFillTensor, moves({FLOATS | INDEX | BOOL}),
            [](In x, int64_t dim, Ints index, Scalar value, Out) {
              return x.index_fill(dim, at::tensor(index), value);
            });
ACLNN_TWINS(Scatter, takes({STANDARD, INDEX, STANDARD}),
            [](In x, int64_t dim, In index, In source, int64_t reduce, Out) {
              return scatter(x, dim, index, source, reduce);
            });
ACLNN_TWINS(ScatterValue, takes({STANDARD, INDEX, STANDARD}),
            [](In x, int64_t dim, In index, Scalar value, int64_t reduce, Out) {
              return scatter(x, dim, index, wrap(value).to(x.dtype()).expand_as(index), reduce);
            });
ACLNN(ScatterAdd, takes({STANDARD, INDEX, STANDARD}),
      [](In x, int64_t dim, In index, In source, Out) {
        return scatter(x, dim, index, source, 1);
      });
ACLNN_TWINS(ScatterReduce, takes({F32, INDEX, F32}).inPlace(STANDARD),
            [](In x, int64_t dim, In index, In source, int64_t reduce, bool with_self, Out) {
              return x.scatter_reduce(dim, wide(index), source, reductionName(reduce, 5),
                                      with_self);
            });
ACLNN(ScatterNdUpdate, moves({FLOATS | INDEX | I8 | BOOL, INDEX, FLOATS | INDEX | I8 | BOOL}),
      [](InOut x, In indices, In updates) {
        x.index_put_(indexList(indices.unbind(-1)), updates);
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
ACLNN(InplaceMaskedScatter, moves({REALS | BOOL, U8 | BOOL, REALS | BOOL}),
      [](InOut x, In mask, In source) { x.masked_scatter_(mask.to(at::kBool), source); });
ACLNN(MaskedSelect, moves({REALS | BOOL, U8 | BOOL, REALS | BOOL}).dense({2}),
      [](In x, In mask, Sized) { return x.masked_select(mask.to(at::kBool)); });
ACLNN(Nonzero, moves({REALS | BOOL, I64}).dense({1}), [](In x, Sized) { return x.nonzero(); });
ACLNN(NonzeroV2, moves({REALS | WIDE_UINTS | BOOL, I64}),
      [](In x, Sized) { return x.nonzero().t(); });

ACLNN(Embedding, moves({STANDARD, INDEX, STANDARD}).rank(0, 2),
      [](In weight, In index, Out) { return gatherRows(weight, 0, index); });
ACLNN(EmbeddingDenseBackward, takes({FLOATS, INTS | F32 | F16 | F64 | BOOL, FLOATS}),
      [](In grad, In index, uint64_t rows, uint64_t padding, bool by_frequency, Out) {
        return at::embedding_dense_backward(grad, wide(index), rows, padding, by_frequency);
      });
ACLNN(EmbeddingRenorm, takes({FLOATS, INDEX}).rank(0, 2),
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
