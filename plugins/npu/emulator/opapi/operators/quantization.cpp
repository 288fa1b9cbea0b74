#include "opapi/operators/quantization.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>

namespace emulator {

Tensor nibbles(In words) {
  const Tensor shifts = at::arange(28, -1, -4, at::kInt);
  return words.unsqueeze(-1).bitwise_left_shift(shifts).bitwise_right_shift(28).flatten(
      words.dim() ? -2 : 0);
}

bool hasMembers(const Call& call, size_t argument) {
  const auto& members = call.arguments[argument].tensors;
  return !members.empty() && members[0] != Argument::kAbsent && agree::given(call, argument);
}

void requireDtypes(const Call& call, std::initializer_list<size_t> arguments,
                   std::initializer_list<std::initializer_list<Dtypes>> rows, Text names) {
  const auto fits = [&](Dtypes taken, size_t i) {
    return taken & (hasMembers(call, i) ? only(call.tensor(i).dtype) : kNone);
  };
  for (const auto& row : rows) {
    if (std::ranges::equal(row, arguments, fits)) return;
  }
  std::string given;
  for (const size_t i : arguments) {
    given += text(" ", hasMembers(call, i) ? nameOf(call.tensor(i).dtype) : "none");
  }
  fail(kRefused, "an A2 has no product for ", names, " of", given);
}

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
          kNotEmulated, "a card would read ", matrices.storage_shape, " of ",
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

std::pair<Tensor, Tensor> quantizeRows(In rows, Dtype dtype) {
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
  if (words.is_floating_point()) return words.to(at::kFloat);
  return words.view(at::kLong).bitwise_and(kScaleBits).to(at::kInt).view(at::kFloat);
}

static Tensor offsetIn(In words) {
  return words.view(at::kLong)
      .bitwise_left_shift(64 - 9 - kOffsetShift)
      .bitwise_right_shift(64 - 9);
}

// Each row of factors serves that many rows of numbers.
static Tensor spreadOver(In numbers, In factors, int64_t group_size) {
  if (!group_size) return factors;
  return factors.repeat_interleave(group_size, 0).slice(0, 0, numbers.size(0));
}

Tensor dequantized(In weight, In scale, In offset, int64_t group_size) {
  const Tensor numbers = numbersIn(weight);
  Tensor values = numbers.to(scale.scalar_type() == at::kHalf ? at::kHalf : at::kFloat);
  if (offset.defined()) values += spreadOver(numbers, offset, group_size);
  return (values * spreadOver(numbers, scale, group_size)).to(scale.scalar_type()).to(at::kFloat);
}

// Exact, as int32.
static Tensor integerProduct(In left, In right) {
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

Tensor requantized(In values, In words, In offset) {
  const Tensor held = offsetIn(words);
  require(!offset.defined() || offset.round().clamp(-256, 255).eq(held).all().item<bool>(),
          kKernelFault, "the offset must be the one that aclnnTransQuantParam put into the scale");
  return narrowed((values * scaleIn(words)).round() + held, at::kChar);
}

Tensor scaledProduct(In x, In weight, const Scaling& scaling, Dtype dtype) {
  const auto& [scale, offset, bias, by_token, correction] = scaling;
  const Tensor left = correction.defined() ? x.to(at::kInt) - 8 : numbersIn(x),
               right = numbersIn(weight);
  Tensor y;
  if (scale.defined() && scale.dim() == 2) {
    y = left.to(at::kFloat)
            .mm(right * spreadOver(right, scaleIn(scale), left.size(1) / scale.size(0)));
  } else {
    y = integerProduct(left, right);
    if (bias.defined() && !bias.is_floating_point()) y += bias;
    if (dtype == at::kInt) return y;
    if (dtype == at::kChar) return requantized(y, scale, offset);
    y = y * scaleIn(scale);
  }
  if (correction.defined()) y += correction;
  if (by_token.defined()) y *= by_token.reshape({-1, 1});
  return bias.defined() && bias.is_floating_point() ? y + bias : y;
}

Shape groupEnds(In list, int64_t list_type, int64_t rows) {
  require(list_type == 0 || list_type == 1, kNotEmulated, "group list type ", list_type,
          " is not emulated");
  const Tensor all = list_type ? list.cumsum(0) : list.to(at::kLong).contiguous();
  const Shape ends(all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel());
  require(ends.empty() || (ends[0] >= 0 && std::ranges::is_sorted(ends) && ends.back() <= rows),
          kKernelFault, "groups that end at ", ends, " do not follow each other within ", rows);
  return ends;
}

Tensor groupOfRows(Ints ends) {
  const Tensor rows = at::arange(ends.back(), at::kLong);
  return at::searchsorted(at::tensor(ends, at::kLong), rows, false, true);
}

}  // namespace emulator
