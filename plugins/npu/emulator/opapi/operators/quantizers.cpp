// Between floats and small integers.
#include <ATen/ops/constant_pad_nd.h>

#include "opapi/operators/quantization.h"

namespace emulator {
namespace {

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
  require(!integerArgument(call, 4), kNotEmulated, "sqrtMode is not emulated");
}

void suitsDynamicQuant(const Call& call) {
  constexpr int64_t kMostExperts = 1024;
  const Shape& x = call.tensor(0).shape;
  holdsNumbers(call, 4, x);
  agree::withShape(call, {5, 6}, {x.begin(), x.end() - 1});
  if (!agree::given(call, 2)) return agree::withShape(call, {1}, {x.back()});
  require(agree::given(call, 1), kNotEmulated, "a card would ignore groups that have no factors");
  const Shape& groups = call.tensor(2).shape;
  require(groups.size() == 1, kRefused, "the ends of the groups must be a vector");
  require(groups[0] <= kMostExperts && call.tensor(1).shape == Shape{groups[0], x.back()},
          byTiling(call), "it takes up to ", kMostExperts, " groups, each with a row of factors");
}

void suitsAscendQuant(const Call& call) {
  const Layout &x = call.tensor(0), &scale = call.tensor(1);
  require(!isPrivate(x.format) && !isPrivate(call.tensor(7).format), kNotEmulated,
          "quantizing in FRACTAL_NZ is not emulated");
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

void suitsFlatQuant(const Call& call) {
  const Shape& x = call.tensor(0).shape;
  require(product(x) > 0 && x[0] <= 262144 && x[1] <= 256 && x[2] <= 256, kRefused,
          "it takes 1 to 262144 matrices of up to 256 by 256");
  agree::withShape(call, {1}, {x[1], x[1]});
  agree::withShape(call, {2}, {x[2], x[2]});
  holdsNumbers(call, 4, x);
  agree::withShape(call, {5}, {x[0]});
  const double clip = call.arguments[3].word.real;
  require(clip > 0 && clip <= 1, kRefused, "the ratio must be above 0, and at most 1");
}

constexpr int64_t kColumnsInBlock = 128;

void suitsBlockQuant(const Call& call) {
  const Text rounding = call.arguments[2].string;
  const bool has_largest = call.arguments.size() == 9 && call.arguments[6].word.real != 0;
  require(call.tensor(0).numel() > 0 && (rounding.empty() || rounding == "rint") &&
              integerArgument(call, 3) == kInt8 && integerArgument(call, 4) == 1 &&
              integerArgument(call, 5) == kColumnsInBlock && !has_largest,
          byTiling(call), "an A2 rounds blocks of 1 by 128 to the nearest int8");
  // CANN's documents and torch_npu's disagree about it.
  require(call.arguments[1].word.real == 0, kNotEmulated, "minScale is not emulated");
}

std::tuple<Tensor, Tensor> quantizeBlocks(In x) {
  const int64_t columns = x.size(-1);
  const Tensor padded = at::constant_pad_nd(x, {0, -columns & (kColumnsInBlock - 1)});
  const auto [numbers, scale] = quantizeRows(padded.unflatten(-1, {-1, kColumnsInBlock}));
  return {numbers.flatten(-2).slice(-1, 0, columns), scale};
}

constexpr Limits kBlockQuant =
    takes({HALVES, I8, F32}).rank(2, 3).generated().check(suitsBlockQuant);
constexpr Limits kTransQuant = takes({F32, F32, FIXED_SCALES})
                                   .rank(1, 2)
                                   .dense({0, 1})
                                   .generated()
                                   .check(suitsTransQuantParam);

}  // namespace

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
          const Tensor groups = groupOfRows(groupEnds(*ends, 0, count));
          require(groups.numel() == count, kKernelFault, "the last group must end at row ", count);
          rows = x * factors->index_select(0, groups).view(x.sizes());
        } else if (factors) {
          rows = x * *factors;
        }
        const Dtype dtype = out.scalar_type();
        if (!offsets.defined())
          return std::tuple_cat(quantizeRows(rows, dtype), std::tuple(Tensor()));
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
          .packed({0, 3})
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

ACLNN(DynamicBlockQuant, kBlockQuant,
      [](In x, double, Text, int64_t, int64_t, int64_t, Out, Out) { return quantizeBlocks(x); });
ACLNN(DynamicBlockQuantV2, kBlockQuant.since(kCann91),
      [](In x, double, Text, int64_t, int64_t, int64_t, double, Out, Out) {
        return quantizeBlocks(x);
      });

ACLNN(FlatQuant,
      takes({HALVES, HALVES, HALVES, I32, F32})
          .rank(3, 3)
          .check(agree::inDtype<0, 1, 2>)
          .check(suitsFlatQuant),
      [](In x, In left, In right, double clip, Out, Out) {
        const Tensor y = left.matmul(x.matmul(right)), scale = y.abs().amax({1, 2}) / (7 / clip);
        return std::tuple(narrowed(y / scale.view({-1, 1, 1}), at::kInt), scale);
      });

ACLNN(TransQuantParamV2, kTransQuant,
      [](In scale, Opt offset, Out out) { writeWords(out, scale, offset, false); });
ACLNN(TransQuantParamV3, kTransQuant,
      [](In scale, Opt offset, int64_t mode, Out out) { writeWords(out, scale, offset, mode); });

}  // namespace emulator
