// Between floats and small integers.
#include "opapi/operators/quantisation.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

namespace emulator {
namespace {

// A word has the upper 19 bits of a float32 scale, an offset of 9 bits, and a mark for signed
// results.
constexpr int64_t kScaleBits = 0xFFFFE000, kOffsetShift = 37, kSignedMark = int64_t{1} << 46;

Tensor nibbles(In words) {
  const Tensor shifts = at::arange(28, -1, -4, at::kInt);
  return words.unsqueeze(-1).bitwise_left_shift(shifts).bitwise_right_shift(28).flatten(
      words.dim() ? -2 : 0);
}

int64_t largestNumber(Dtype dtype) { return dtype == at::kInt ? 7 : 127; }

// A vector, shaped to broadcast along an axis of `x`.
Tensor alongAxis(In vector, In x, int64_t axis) {
  Shape shape(x.dim(), 1);
  if (vector.numel() != 1) shape.at(axis < 0 ? axis + x.dim() : axis) = vector.numel();
  return vector.reshape(shape);
}

void suitsAntiQuant(const Call& call) {
  Shape shape = call.tensor(0).shape;
  if (call.tensor(0).dtype == kInt32) {
    if (shape.empty()) shape = {1};
    shape.back() *= kNumbersInWord;
  }
  agree::withShape(call, {5}, shape);
  agree::withDtype(call.tensor(5), DataType(integerArgument(call, 3)));
  const Shape& scale = call.tensor(1).shape;
  require(!shape.empty() && (scale == Shape{1} || scale == Shape{shape.back()}), kRefused,
          "the scale must be a vector, of one element or one for each column");
  require(!integerArgument(call, 4), kUnsupported, "sqrtMode is not emulated");
}

void suitsDynamicQuant(const Call& call) {
  constexpr int64_t kMostExperts = 1024;
  const Shape& x = call.tensor(0).shape;
  holdsNumbers(call, 4, x);
  agree::withShape(call, {5, 6}, {x.begin(), x.end() - 1});
  if (!agree::given(call, 2)) return agree::withShape(call, {1}, {x.back()});
  require(agree::given(call, 1), kUnsupported, "a card would ignore groups that have no factors");
  const Shape& groups = call.tensor(2).shape;
  require(groups.size() == 1, kRefused, "the ends of the groups must be a vector");
  require(groups[0] <= kMostExperts && call.tensor(1).shape == Shape{groups[0], x.back()},
          byTiling(call), "it takes up to ", kMostExperts, " groups, each with a row of factors");
}

void suitsAscendQuant(const Call& call) {
  const Layout &x = call.tensor(0), &scale = call.tensor(1);
  require(x.dtype == kFloat || x.dtype == scale.dtype, kRefused,
          "the scale must have the dtype of a half-precision input");
  agree::withDtype(call.tensor(7), DataType(integerArgument(call, 5)));
  holdsNumbers(call, 7, x.shape);
  const int64_t given = integerArgument(call, 6), axis = given < 0 ? given + x.rank() : given;
  require(axis >= std::max<int64_t>(x.rank() - 2, 0) && axis < x.rank(), kRefused,
          "the axis must be one of the last two");
  require((scale.rank() == 1 || (scale.rank() == x.rank() && scale.shape[axis] == scale.numel())) &&
              (scale.numel() == 1 || scale.numel() == x.shape[axis]),
          kRefused, "the scale must have one element, or one for each position along the axis");
  const Text mode = call.arguments[4].string;
  require(mode == "round" || mode == "floor" || mode == "ceil" || mode == "trunc", kRefused,
          "there is no rounding mode ", mode);
}

void suitsQuantize(const Call& call) {
  const Layout &x = call.tensor(0), &scale = call.tensor(1);
  const int64_t axis = integerArgument(call, 4);
  agree::withDtype(call.tensor(5), DataType(integerArgument(call, 3)));
  agree::withShape(call, {5}, x.shape);
  require(scale.rank() == 1 &&
              (scale.numel() == 1 || (-x.rank() <= axis && axis < x.rank() &&
                                      scale.numel() == x.shape[(axis + x.rank()) % x.rank()])),
          kRefused, "the scale must have one element, or one for each position along the axis");
  if (scale.dtype == kBFloat16 || (agree::given(call, 2) && call.tensor(2).dtype == kBFloat16)) {
    agree::inDtype<0, 1, 2>(call);
  }
}

void suitsTransQuantParam(const Call& call) {
  const auto isRow = [](const Layout& tensor) {
    return tensor.numel() > 0 &&
           (tensor.rank() == 1 || (tensor.rank() == 2 && tensor.shape[0] == 1));
  };
  const Layout &scale = call.tensor(0), &offset = call.tensor(call.arguments[1].present);
  require(isRow(scale) && isRow(offset) &&
              (scale.numel() == offset.numel() || scale.numel() == 1 || offset.numel() == 1),
          kRefused, "the scale and offset must be rows of one length, or of one element");
  const int64_t mode = call.arguments.size() == 4 ? integerArgument(call, 2) : 0;
  require(mode == 0 || mode == 1, kRefused, "there is no rounding mode ", mode);
}

void writeWords(In out, In scale, Opt offset, bool rounds) {
  Tensor bits = scale.view(at::kInt).to(at::kLong);
  if (rounds) bits = bits + 0xFFF + bits.bitwise_right_shift(13).bitwise_and(1);
  Tensor words = bits.bitwise_and(kScaleBits).bitwise_or(kSignedMark).flatten();
  if (offset) {
    const Tensor number = offset->flatten().round().clamp(-256, 255).to(at::kLong);
    words = words.bitwise_or(number.bitwise_and(0x1FF).bitwise_left_shift(kOffsetShift));
  }
  assign(out.view(at::kLong), scale.dim() == 2 ? words.unsqueeze(0) : words);
}

constexpr Limits kTransQuant = takes({F32, F32, FIXED_SCALES})
                                   .rank(1, 2)
                                   .dense({0, 1})
                                   .generated()
                                   .check(suitsTransQuantParam);

}  // namespace

bool liesTransposed(const Layout& matrices) {
  Shape shape = matrices.shape, strides = matrices.strides;
  const size_t last = shape.size() - 1;
  std::swap(shape[last], shape[last - 1]), std::swap(strides[last], strides[last - 1]);
  int64_t expected = 1;
  for (size_t i = shape.size(); i-- > 0; expected *= shape[i]) {
    if (strides[i] != expected) return false;
  }
  return true;
}

static bool packedDownColumns(const Layout& matrices) {
  return liesTransposed(matrices) && matrices.shape.back() * matrices.shape.end()[-2] != 1;
}

Shape numbersShape(const Layout& matrices) {
  require(matrices.rank() >= 2, kRefused, matrices.shape, " is not a matrix");
  require(matrices.format != kFractalNZ ||
              matrices.storage_shape.back() * itemSize(matrices.dtype) == kBlockRowBytes,
          kUnsupported, "a card would read ", matrices.storage_shape, " of ",
          nameOf(matrices.dtype), " as blocks whose rows have 32 bytes");
  Shape shape = matrices.shape;
  if (matrices.dtype == kInt32) shape.end()[-1 - packedDownColumns(matrices)] *= kNumbersInWord;
  return shape;
}

Tensor numbersIn(In matrices) {
  if (matrices.scalar_type() != at::kInt) return matrices;
  const Layout layout{.shape = matrices.sizes().vec(), .strides = matrices.strides().vec()};
  return packedDownColumns(layout) ? nibbles(matrices.mT()).mT() : nibbles(matrices);
}

Tensor narrowed(In values, Dtype dtype) {
  const int64_t most = largestNumber(dtype);
  const Tensor numbers = values.nan_to_num().round().clamp(-most - 1, most).to(dtype);
  if (dtype != at::kInt) return numbers;
  const Tensor words = numbers.bitwise_and(15).unflatten(-1, {-1, kNumbersInWord});
  return words.bitwise_left_shift(at::arange(0, 32, 4, at::kInt)).sum(-1).to(at::kInt);
}

std::pair<Tensor, Tensor> quantiseRows(In rows, Dtype dtype) {
  const Tensor scale = rows.abs().amax(-1) / largestNumber(dtype);
  return {narrowed(rows / scale.unsqueeze(-1), dtype), scale};
}

void holdsNumbers(const Call& call, size_t argument, Shape shape) {
  if (call.tensor(argument).dtype == kInt32) {
    require(shape.back() % kNumbersInWord == 0, kRefused, "rows of ", shape.back(),
            " numbers do not fill words of ", kNumbersInWord);
    shape.back() /= kNumbersInWord;
  }
  agree::withShape(call, {argument}, shape);
}

Tensor scaleIn(In words) {
  if (words.is_floating_point()) return words;
  return words.view(at::kLong).bitwise_and(kScaleBits).to(at::kInt).view(at::kFloat);
}

Tensor offsetIn(In words) {
  return words.view(at::kLong)
      .bitwise_left_shift(64 - 9 - kOffsetShift)
      .bitwise_right_shift(64 - 9);
}

Tensor dequantised(In numbers, In scale, In offset, int64_t group_size) {
  const auto spread = [&](In factors) {
    return group_size ? factors.repeat_interleave(group_size, 0).slice(0, 0, numbers.size(0))
                      : factors;
  };
  return (offset.defined() ? numbers + spread(offset) : numbers) * spread(scale);
}

Tensor integerProduct(In left, In right) {
  // float32 is fast, and exact for sums of this many products of int8.
  constexpr int64_t kDepth = 1024;
  Tensor sum;
  for (int64_t start = 0; start < left.size(-1); start += kDepth) {
    const auto part = [&](In whole, int64_t axis) {
      return whole.slice(axis, start, start + kDepth).to(at::kFloat);
    };
    const Tensor term = part(left, -1).matmul(part(right, -2)).to(at::kInt);
    sum = start ? sum + term : term;
  }
  return sum;
}

Tensor groupOfRows(In ends, int64_t rows) {
  const Tensor bounds = ends.to(at::kLong).contiguous();
  require(bounds.diff().ge(0).all().item<bool>() && bounds[0].item<int64_t>() >= 0 &&
              bounds[-1].item<int64_t>() <= rows,
          kKernelFault, "the groups must follow each other within ", rows, " rows");
  return at::searchsorted(bounds, at::arange(bounds[-1].item<int64_t>(), at::kLong), false, true);
}

ACLNN(AscendAntiQuant,
      takes({I8 | I32, F32 | BF16, F32 | BF16, HALVES})
          .check(suitsAntiQuant)
          .check(agree::inDtype<1, 2>)
          .check(agree::inShape<1, 2>),
      [](In x, In scale, Opt offset, int64_t, bool, Out) {
        const Tensor numbers = x.scalar_type() == at::kInt ? nibbles(x) : x;
        return (offset ? numbers + *offset : numbers) * scale;
      });

// With an output for offsets, each row spans all the numbers.
ACLNN(DynamicQuantV2,
      takes({HALVES, HALVES, I32, I8 | I32, F32})
          .rank(2, 8)
          .check(agree::inDtype<0, 1>)
          .check(suitsDynamicQuant),
      [](In x, Opt factors, Opt ends, int64_t, Out out, Out, OptOut offsets) {
        Tensor rows = x;
        if (ends) {
          const int64_t count = x.numel() / x.size(-1);
          const Tensor groups = groupOfRows(*ends, count);
          require(groups.numel() == count, kKernelFault, "the last group must end at row ", count);
          rows = x * factors->index_select(0, groups).view(x.sizes());
        } else if (factors) {
          rows = x * *factors;
        }
        const Dtype dtype = out.scalar_type();
        if (!offsets.defined())
          return std::tuple_cat(quantiseRows(rows, dtype), std::tuple(Tensor()));
        const int64_t most = largestNumber(dtype);
        const Tensor top = rows.amax(-1), scale = (top - rows.amin(-1)) / (2 * most + 1);
        const Tensor offset = most - top / scale;
        return std::tuple(narrowed(rows / scale.unsqueeze(-1) + offset.unsqueeze(-1), dtype), scale,
                          offset);
      });

// A2's library has the entry point only to refuse it. If it were absent, torch_npu would ask for
// scales by token where it was told otherwise.
static Status needsAscend950(const char* name) {
  return api(name, [] { fail(kInternal, "only an Ascend 950 has this operator"); });
}
ACL_API int aclnnDynamicQuantV3GetWorkspaceSize() { return needsAscend950("aclnnDynamicQuantV3"); }
ACL_API int aclnnDynamicQuantV3() { return needsAscend950("aclnnDynamicQuantV3"); }

ACLNN(AscendQuantV3,
      takes({FLOATS, FLOATS, FLOATS, I8 | I32})
          .rank(1, 8)
          .check(agree::inDtype<1, 2>)
          .check(agree::inShape<1, 2>)
          .check(suitsAscendQuant),
      [](In x, In scale, Opt offset, bool twice, Text mode, int32_t, int32_t axis, Out out) {
        const Tensor factor = alongAxis(scale, x, axis);
        Tensor y = twice ? x * factor * factor : x * factor;
        if (offset) y += alongAxis(*offset, x, axis);
        y = mode == "floor"   ? y.floor()
            : mode == "ceil"  ? y.ceil()
            : mode == "trunc" ? y.trunc()
                              : y;
        return narrowed(y, out.scalar_type());
      });

// Here an int32 is one number.
ACLNN(Quantize,
      takes({FLOATS, FLOATS, BYTES | I32 | BF16, BYTES | I32})
          .check(agree::inShape<1, 2>)
          .check(suitsQuantize),
      [](In x, In scale, Opt zero, Dtype dtype, int32_t axis, Out) {
        Tensor y = x / alongAxis(scale, x, axis);
        if (zero) y += alongAxis(*zero, x, axis);
        if (dtype == at::kChar) return narrowed(y, dtype);
        const auto [least, most] =
            dtype == at::kByte ? std::pair(0, UINT8_MAX) : std::pair(INT32_MIN, INT32_MAX);
        return y.nan_to_num().round().to(at::kDouble).clamp(least, most).to(dtype);
      });

ACLNN(TransQuantParamV2, kTransQuant,
      [](In scale, Opt offset, Out out) { writeWords(out, scale, offset, false); });
ACLNN(TransQuantParamV3, kTransQuant,
      [](In scale, Opt offset, int64_t mode, Out out) { writeWords(out, scale, offset, mode); });

}  // namespace emulator
