// SwiGLU with quantized results.
#include <ATen/ops/silu.h>

#include "opapi/operators/quantization.h"

namespace emulator {
namespace {

// The rows of x that are in a group: a card writes nothing for the others.
struct GatedRows {
  GatedRows(In x, Opt list, int64_t list_type) : rows(x.flatten(0, -2)) {
    const Shape ends = list ? groupEnds(*list, list_type, rows.size(0)) : Shape{rows.size(0)};
    count = ends.size();
    groups = groupOfRows(ends);
    rows = rows.slice(0, 0, ends.back());
  }
  // For each row, its group's part of a table.
  Tensor spread(In table) const { return table.reshape({count, -1}).index_select(0, groups); }
  void write(In out, In values) const {
    assign(out.view({-1, out.size(-1)}).slice(0, 0, rows.size(0)), values);
  }
  void writeScales(In out, In values) const { write(out.unsqueeze(-1), values.unsqueeze(-1)); }

  Tensor rows, groups;
  int64_t count;
};

bool isDynamic(Text mode) {
  require(mode.empty() || mode == "static" || mode == "dynamic", kRefused, "there is no mode ",
          mode);
  return mode == "dynamic";
}

// Its outputs are last. Gives the number of groups, and the length of a result's rows.
std::pair<int64_t, int64_t> gateSizes(const Call& call, size_t list, int64_t numbers_in_byte = 1) {
  Shape shape = call.tensor(0).shape;
  require(product(shape) > 0 && shape.back() % (2 * numbers_in_byte) == 0, byTiling(call), shape,
          " cannot be halved");
  const int64_t half = shape.back() / 2;
  shape.back() = half / numbers_in_byte;
  agree::withShape(call, {call.arguments.size() - 2}, shape);
  agree::withShape(call, {call.arguments.size() - 1}, {shape.begin(), shape.end() - 1});
  if (!agree::given(call, list)) return {1, half};
  require(call.tensor(list).rank() == 1, kNotEmulated, "only a vector of groups is emulated");
  return {call.tensor(list).numel(), half};
}

void suitsSwiGluQuant(const Call& call) {
  const int64_t type = integerArgument(call, 7), list_type = integerArgument(call, 6);
  constexpr int64_t kInt4 = 29;
  require((type == kInt8 || type == kInt4) && (list_type == 0 || list_type == 1), byTiling(call),
          "it gives int8 or int4, and has group list types 0 and 1");
  const auto [groups, half] = gateSizes(call, 3, type == kInt4 ? 2 : 1);
  require(half <= 4096 && groups <= 1024, byTiling(call),
          "it takes rows of up to 8192, in up to 1024 groups");
  require(type == kInt8 || half % kNumbersInWord == 0, kNotEmulated,
          "int4 is emulated for whole words");
  if (agree::given(call, 1) && call.tensor(1).shape != Shape{groups})
    agree::withShape(call, {1}, {groups, half});
  require(agree::given(call, 1) || !agree::given(call, 3), kNotEmulated,
          "a card would ignore groups that have no factors");
  if (isDynamic(call.arguments[5].string)) return;
  require(agree::given(call, 1) && agree::given(call, 2), byTiling(call),
          "the static mode needs factors and offsets");
  agree::inShape<1, 2>(call);
}

void suitsDequantSwiglu(const Call& call) {
  enum : size_t { kWeightScale = 1, kTokenScale, kBias, kScale, kOffset, kGroups, kMode = 8 };
  const Status status = byTiling(call);
  const Layout& x = call.tensor(0);
  const auto [groups, half] = gateSizes(call, kGroups);
  const bool grouped = agree::given(call, kGroups),
             dynamic = isDynamic(call.arguments[kMode].string);
  const auto has = [&](size_t i, int64_t count) {
    return !agree::given(call, i) || call.tensor(i).numel() == count;
  };
  const auto hasRow = [&](size_t i, int64_t length) {
    return !agree::given(call, i) || call.tensor(i).shape == Shape{groups, length} ||
           (groups == 1 && call.tensor(i).shape == Shape{length});
  };
  require(!grouped || (x.dtype != kFloat16 && half % 32 == 0 && half <= 10496), status,
          "groups take int32 or bfloat16, in rows that are a multiple of 64 up to 20992");
  if (x.dtype == kInt32) {
    require(agree::given(call, kWeightScale) && hasRow(kWeightScale, 2 * half) &&
                hasRow(kBias, 2 * half) && has(kTokenScale, x.numel() / (2 * half)),
            status,
            "int32 needs a scale for each column, and takes such a bias and a scale for each row");
  } else {
    require(has(kWeightScale, 0) && has(kTokenScale, 0) && has(kBias, 0), kNotEmulated,
            "a card would ignore the scales and the bias of floats");
  }
  const bool one_each = (!dynamic || !grouped) && has(kScale, groups);
  require((hasRow(kScale, half) || one_each) &&
              (grouped || !agree::given(call, kScale) || call.tensor(kScale).dtype == kFloat),
          status, "quantScale must have a row for each group, and be float32 without groups");
  require(agree::given(call, kOffset) != dynamic && (dynamic || agree::given(call, kScale)), status,
          "the static mode needs quantScale and quantOffset, and the dynamic takes no offset");
  agree::inShape<kScale, kOffset>(call);
  agree::inDtype<kScale, kOffset>(call);
}

void suitsDequantSwigluV2(const Call& call) {
  const int64_t axis = integerArgument(call, 11), variant = integerArgument(call, 12);
  const Text rounding = call.arguments[10].string;
  require(integerArgument(call, 9) == kInt8 && (rounding.empty() || rounding == "rint") &&
              (axis == -1 || axis == call.tensor(0).rank() - 1) && (variant == 0 || variant == 1),
          byTiling(call), "an A2 halves the last axis, rounds to int8, and has swigluMode 0 and 1");
  // Not a refusal, since CANN makes none.
  require(!variant || agree::given(call, 6), kNotEmulated,
          "without groups, a card would ignore swigluMode");
}

template <class Gate>
void dequantSwiglu(In x, Opt weight_scale, Opt by_token, Opt bias, Opt scale, Opt offset, Opt sizes,
                   Text mode, In out, In out_scale, Gate gate) {
  const GatedRows part(x, sizes, 1);
  Tensor y = part.rows;
  if (bias && !bias->is_floating_point()) y = y + part.spread(*bias);
  if (weight_scale) y = y * part.spread(*weight_scale);
  if (by_token) y = y * by_token->reshape({-1, 1}).slice(0, 0, y.size(0));
  if (bias && bias->is_floating_point()) y = y + part.spread(*bias);
  y = gate(y);
  if (!isDynamic(mode))
    return part.write(out, narrowed(y / part.spread(*scale) + part.spread(*offset), at::kChar));
  const auto [numbers, scales] = quantizeRows(scale ? y * part.spread(*scale) : y);
  part.write(out, numbers);
  part.writeScales(out_scale, scales);
}

constexpr Limits dequantSwigluLimits(Dtypes factors) {
  return takes({HALVES | I32, F32, F32, FLOATS | I32, factors, factors, I64, I8, F32})
      .rank(2, 8)
      .dense({0, 1, 2, 3, 4, 5, 6})
      .generated()
      .check(suitsDequantSwiglu);
}

}  // namespace

Tensor gatedHalves(In x, bool activate_left) {
  const Tensors both = x.chunk(2, -1);
  return at::silu(both[!activate_left]) * both[activate_left];
}

// Unlike the others, it gives the factors that it has multiplied by.
ACLNN(SwiGluQuantV2,
      takes({FLOATS, F32, F32, I32, I8, F32})
          .rank(2, 8)
          .dense({0, 1, 2, 3})
          .generated()
          .check(suitsSwiGluQuant),
      [](In x, Opt factors, Opt offsets, Opt list, bool left, Text mode, int64_t list_type,
         int64_t type, Out out, Out out_scale) {
        const GatedRows part(x, list, list_type);
        const Dtype dtype = type == kInt8 ? at::kChar : at::kInt;
        Tensor y = gatedHalves(part.rows, left);
        if (factors) y *= part.spread(*factors);
        if (isDynamic(mode)) {
          const Tensor scale = largestNumber(dtype) / y.abs().amax(-1);
          part.writeScales(out_scale, scale);
          y *= scale.unsqueeze(-1);
        } else {
          y += part.spread(*offsets);
        }
        part.write(out, narrowed(y, dtype).view(at::kChar));
      });

ACLNN(DequantSwigluQuant, dequantSwigluLimits(F32),
      [](In x, Opt weight_scale, Opt by_token, Opt bias, Opt scale, Opt offset, Opt sizes,
         bool left, Text mode, Out out, Out out_scale) {
        dequantSwiglu(x, weight_scale, by_token, bias, scale, offset, sizes, mode, out, out_scale,
                      [&](In y) { return gatedHalves(y, left); });
      });
// Its variant pairs neighbours, and clamps them.
ACLNN(DequantSwigluQuantV2, dequantSwigluLimits(FLOATS).since(kCann90).check(suitsDequantSwigluV2),
      [](In x, Opt weight_scale, Opt by_token, Opt bias, Opt scale, Opt offset, Opt sizes,
         bool left, Text mode, int64_t, Text, int64_t, int64_t variant, double limit, double alpha,
         double shift, Out out, Out out_scale) {
        const auto gate = [&](In y) {
          if (!variant) return gatedHalves(y, left);
          const Tensor even = y.slice(1, 0, {}, 2).clamp_max(limit),
                       odd = y.slice(1, 1, {}, 2).clamp(-limit, limit);
          return even * (alpha * even).sigmoid() * (odd + shift);
        };
        dequantSwiglu(x, weight_scale, by_token, bias, scale, offset, sizes, mode, out, out_scale,
                      gate);
      });

}  // namespace emulator
