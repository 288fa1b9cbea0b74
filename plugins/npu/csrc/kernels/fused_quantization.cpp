// torch_npu's functions between floats and small integers. A call that a kernel declines goes to
// its definition in devicehub_npu/fused/quantized/quantization.py, which names what is wrong with
// it.
#include "kernels/quantized.h"

namespace npu {
namespace {

const auto AntiQuant = aclnn<In, Aux, Aux, Int, Flag, AuxOut>("AscendAntiQuant", kI8 | kI32);
const auto DynamicQuant =
    aclnn<In, Aux, Aux, Int, AuxOut, AuxOut, AuxOut>("DynamicQuantV2", kHalves);
const auto AscendQuant =
    aclnn<In, Aux, Aux, Flag, Text, Int32, Int32, AuxOut>("AscendQuantV3", kCoreFloats);
const auto Quantize = aclnn<In, Aux, Aux, Dtype, Int32, AuxOut>("Quantize", kCoreFloats);
const auto BlockQuant =
    aclnn<In, Double, Text, Int, Int, Int, AuxOut, AuxOut>("DynamicBlockQuant", kHalves, 3)
        .generated();
const auto FlatQuant = aclnn<In, In, In, Double, AuxOut, AuxOut>("FlatQuant", kHalves, 3);

// torch's numbers for its quantized dtypes, and torch_npu's for int4.
enum : int64_t { kQint8 = 12, kQuint8 = 13, kQint32 = 14, kQuint4x2 = 16, kInt4 = 285 };

void anti_quant(Plan& plan, const Tensor& x, const Tensor& scale, const Tensor& offset,
                Value wanted) {
  const auto dtype = dh_dtype(wanted.integer());
  decline_if(x.numel() == 0, "the input is empty");
  decline_if(!(only(dtype) & kHalves) || !scale.is(kF32 | kBf16) ||
                 (offset && offset.dtype != scale.dtype),
             "CANN does not dequantize in these dtypes");
  Dims sizes = x.sizes;
  if (x.is(kI32)) sizes[-1] *= kNumbersInWord;
  plan.call(AntiQuant, {x, scale, offset, facts(dtype).acl, false, plan.make_output(dtype, sizes)});
}

template <bool symmetric>
void dynamic_quant(Plan& plan, const Tensor& x, const Tensor& factors, const Tensor& ends,
                   Value wanted, std::string_view mode, double largest) {
  constexpr int64_t kMostGroups = 1024;
  decline_if(x.rank() < 2 || x.numel() == 0, "the input is empty, or has no rows");
  decline_if(mode != "pertoken" || largest != 0, "an A2 only has a plain scale for each token");
  decline_if(ends && (!factors || ends.rank() != 1 || !ends.is(kIndices) || ends.numel() == 0 ||
                      ends.numel() > kMostGroups),
             "it takes 1 to 1024 groups, with their factors");
  const Dims row{x.sizes[-1]};
  decline_if(factors && (factors.dtype != x.dtype ||
                         factors.sizes != (ends ? Dims{ends.numel(), row[0]} : row)),
             "the factors do not suit the input");
  Dims rows = x.sizes;
  rows.erase(x.rank() - 1);
  const Tensor out = make_numbers(plan, holder_of(wanted), x.sizes);
  const Tensor scale = plan.make_output(DH_FLOAT32, rows);
  const Tensor offset = symmetric ? Tensor{} : plan.make_output(DH_FLOAT32, rows);
  plan.call(DynamicQuant,
            {x, factors, plan.as(DH_INT32, ends), facts(out.dtype).acl, out, scale, offset});
}

void quantize_by_division(Plan& plan, const Tensor& x, const Tensor& scale, const Tensor& zero,
                          int64_t wanted, int64_t axis) {
  const int64_t plain = wanted == kQint8    ? int64_t{DH_INT8}
                        : wanted == kQuint8 ? int64_t{DH_UINT8}
                        : wanted == kQint32 ? int64_t{DH_INT32}
                                            : wanted;
  decline_if(plain != DH_INT8 && plain != DH_UINT8 && plain != DH_INT32, "it has no such result");
  const bool narrow = x.is(kBf16) && scale.is(kBf16) && (!zero || zero.is(kBf16));
  decline_if(zero && !narrow && !zero.is(kI8 | kU8 | kI32), "the zero points are not integers");
  const Tensor divisor = scale.is(kBf16) && !narrow ? plan.as(DH_FLOAT32, scale) : scale;
  const Tensor out = plan.make_output(dh_dtype(plain), x.sizes);
  plan.call(Quantize, {x, divisor, zero, facts(out.dtype).acl, axis, out});
}

void quantize(Plan& plan, const Tensor& x, const Tensor& scale, const Tensor& zero, Value wanted,
              int64_t axis, bool divides) {
  // When it multiplies, torch_npu takes every axis that is counted from the front for the last.
  if (!divides) axis = std::min<int64_t>(axis, -1);
  decline_if(x.rank() == 0 || x.numel() == 0 || !x.is(kCoreFloats) || !scale.is(kCoreFloats),
             "it takes an array of floats");
  const bool has_axis = axis >= -x.rank() && axis < x.rank();
  const bool shaped =
      !divides && has_axis && scale.rank() == x.rank() && scale.sizes[axis] == scale.numel();
  decline_if((scale.rank() != 1 && !shaped) || (zero && zero.sizes != scale.sizes) ||
                 (scale.numel() != 1 && (!has_axis || scale.numel() != x.sizes[axis])),
             "the scales do not suit the axis");
  if (divides) return quantize_by_division(plan, x, scale, zero, wanted.integer(), axis);
  decline_if(!has_axis || axis < -2, "the axis is not one of the last two");
  const bool alike = scale.dtype == x.dtype && (!zero || zero.dtype == x.dtype);
  const dh_dtype dtype = alike ? x.dtype : DH_FLOAT32;
  const Tensor out = make_numbers(plan, holder_of(wanted), x.sizes);
  plan.call(AscendQuant, {plan.as(dtype, x), plan.as(dtype, scale), plan.as(dtype, zero), false,
                          "round", facts(out.dtype).acl, axis, out});
}

void block_quant(Plan& plan, const Tensor& x, double least, std::string_view rounding,
                 int64_t dtype, int64_t rows, int64_t columns, double largest) {
  decline_if(x.rank() < 2 || x.numel() == 0 || least != 0 || rounding != "rint" ||
                 dtype != DH_INT8 || rows != 1 || columns != 128 || largest != 0,
             "an A2 rounds blocks of 1 by 128 to the nearest int8");
  Dims blocks = x.sizes;
  blocks[-1] = (blocks[-1] + columns - 1) / columns;
  const Tensor out = plan.make_output(DH_INT8, x.sizes);
  plan.call(BlockQuant, {x, least, "rint", facts(DH_INT8).acl, rows, columns, out,
                         plan.make_output(DH_FLOAT32, blocks)});
}

void kronecker_quant(Plan& plan, const Tensor& x, const Tensor& left, const Tensor& right,
                     Value clip, Value wanted, Value largest) {
  const Dims& sizes = x.sizes;
  decline_if(
      x.rank() != 3 || x.numel() == 0 || sizes[0] > 262144 || sizes[1] > 256 || sizes[2] > 256,
      "it takes 1 to 262144 matrices of up to 256 by 256");
  decline_if(left.sizes != Dims{sizes[1], sizes[1]} || right.sizes != Dims{sizes[2], sizes[2]} ||
                 left.dtype != x.dtype || right.dtype != x.dtype,
             "the factors do not suit the input");
  const double ratio = clip.real(1);
  decline_if(!(ratio > 0 && ratio <= 1) || largest.real() != 0 ||
                 (!wanted.is_none() && holder_of(wanted) != DH_INT32),
             "an A2 lacks this option");
  const Tensor out = make_numbers(plan, DH_INT32, sizes);
  plan.call(FlatQuant, {x, left, right, ratio, out, plan.make_output(DH_FLOAT32, {sizes[0]})});
}

constexpr const char* kDynamicArguments =
    "input smooth_scales group_index dst_type quant_mode dst_type_max";

const Kernels kernels{
    {"npu::_anti_quant", "x scale offset dtype", kOwnOutputs, anti_quant},
    {"npu::npu_dynamic_quant", kDynamicArguments, kOwnOutputs, dynamic_quant<true>},
    {"npu::npu_dynamic_quant_asymmetric", kDynamicArguments, kOwnOutputs, dynamic_quant<false>},
    {"npu::npu_quantize", "input scales zero_points dtype axis div_mode", kOwnOutputs, quantize},
    {"npu::npu_dynamic_block_quant",
     "x min_scale round_mode dst_type row_block_size col_block_size dst_type_max", kOwnOutputs,
     block_quant},
    {"npu::npu_kronecker_quant", "x kronecker_p1 kronecker_p2 clip_ratio dst_dtype dst_type_max",
     kOwnOutputs, kronecker_quant},
};

}  // namespace

dh_dtype holder_of(Value wanted) {
  const int64_t number = wanted.integer(DH_INT8);
  if (number == DH_INT8 || number == kQint8) return DH_INT8;
  decline_if(number != DH_INT32 && number != kQuint4x2 && number != kInt4,
             "an A2 quantizes to int8 or int4");
  return DH_INT32;
}

Tensor make_numbers(Plan& plan, dh_dtype dtype, Dims sizes) {
  if (dtype == DH_INT32) {
    decline_if(sizes[-1] % kNumbersInWord != 0, "the rows do not fill whole words");
    sizes[-1] /= kNumbersInWord;
  }
  return plan.make_output(dtype, sizes);
}

}  // namespace npu
