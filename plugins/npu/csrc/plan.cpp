#include "plan.h"

#include <algorithm>
#include <cmath>

namespace npu {
namespace {

constexpr size_t kScratchAlignment = 512;
constexpr size_t kScratchPadding = 32;
// A tensor without elements is described without an address, so that it never needs a rebind.
constexpr int32_t kNoAddress = -2;

// Visits the parameters for which a call gives arguments.
template <class Visit>
void for_each_argument(const Operator& op, Visit visit) {
  size_t index = 0;
  for (Parameter parameter : op.prototype.parameters) {
    if (!is_supplied(parameter)) visit(parameter, index++);
  }
}

// A dtype of the operator's that holds every value of `dtype`. Computing in it and casting back is
// what torch's CPU kernels do for half precision, and wraps as narrow integers do.
dh_dtype wider_dtype(const Operator& op, dh_dtype dtype) {
  auto widens = [&](Dtypes from, Dtypes to) { return (only(dtype) & from) && (op.dtypes & to); };
  constexpr Dtypes kNarrow = kBool | kU8 | kI8 | kI16;
  if (widens(kF16 | kBf16, kF32)) return DH_FLOAT32;
  if (widens(kNarrow, kI32)) return DH_INT32;
  if (widens(kNarrow | kI32, kI64)) return DH_INT64;
  stop(DH_DECLINED, "%s does not take %s", op.name(), facts(dtype).name);
}

}  // namespace

dh_dtype Arg::dtype() const {
  if (source_ == kTensors) return count_ && *tensors_ ? tensors_->dtype : DH_DTYPE_LIMIT;
  const dh_value& first = value_.kind == DH_LIST && value_.length ? value_.items[0] : value_;
  return first.kind == DH_TENSOR ? first.tensor->dtype : DH_DTYPE_LIMIT;
}

int Arg::rank() const {
  if (source_ == kTensors) return count_ == 1 ? tensors_->rank() : 0;
  return value_.kind == DH_TENSOR ? value_.tensor->rank : 0;
}

bool Plan::needs_dense_stand_in(const Operator& op, Parameter parameter, const Arg& argument) {
  return op.needs_dense_outputs && is_output(parameter) && is_tensor(parameter) &&
         !argument.tensor().is_contiguous();
}

void Plan::call(const Operator& op, std::span<const Arg> arguments) {
  if (!op.is_installed())
    stop(DH_DECLINED, "this CANN installation lacks %s%s", op.name(), load_failures());
  dh_dtype dtype = DH_DTYPE_LIMIT;
  bool needs_stand_in = false;
  for_each_argument(op, [&](Parameter parameter, size_t index) {
    needs_stand_in |= needs_dense_stand_in(op, parameter, arguments[index]);
    if (!is_data(parameter)) return;
    if (dtype == DH_DTYPE_LIMIT) {
      dtype = arguments[index].dtype();
      if (arguments[index].rank() > op.max_rank) {
        stop(DH_DECLINED, "%s takes at most %d dimensions", op.name(), op.max_rank);
      }
    }
    needs_stand_in |= arguments[index].is_number();
  });
  if ((only(dtype) & op.dtypes) && !needs_stand_in) [[likely]] {
    record(op, arguments);
  } else {
    call_converting(op, arguments, dtype);
  }
}

void Plan::call_converting(const Operator& op, std::span<const Arg> arguments, dh_dtype dtype) {
  dh_dtype wide = only(dtype) & op.dtypes ? dtype : wider_dtype(op, dtype);
  Arg converted[kMaxParameters];
  Tensor stand_ins[kMaxParameters];
  for_each_argument(op, [&](Parameter parameter, size_t index) {
    const Arg& argument = converted[index] = arguments[index];
    if (is_data(parameter) && argument.is_number()) {
      stand_ins[index] = full(wide, {}, argument);
    } else if (!is_data(parameter) || wide == dtype || argument.dtype() != dtype) {
      if (!needs_dense_stand_in(op, parameter, argument)) return;
      stand_ins[index] = scratch_like(argument.tensor());
    } else if (is_list(parameter)) {
      stop(DH_DECLINED, "%s does not take %s", op.name(), facts(dtype).name);
    } else {
      Tensor tensor = argument.tensor();
      stand_ins[index] = parameter == Out ? staged(wide, tensor) : as(wide, tensor);
    }
    converted[index] = stand_ins[index];
  });
  record(op, {converted, arguments.size()});
  for_each_argument(op, [&](Parameter parameter, size_t index) {
    if (stand_ins[index] && parameter != In) copy(arguments[index].tensor(), stand_ins[index]);
  });
}

void Plan::record(const Operator& op, std::span<const Arg> arguments) {
  Program::Step step{.functions = op.functions(),
                     .first_binding = uint32_t(program_.bindings_.size()),
                     .first_word = uint32_t(program_.words_.size()),
                     .repeatable = op.is_repeatable,
                     .op = &op};
  const Arg* next = arguments.data();
  uint32_t flat_index = 0;
  for (Parameter parameter : op.prototype.parameters) {
    Word word{};
    Program::Extent extent{};
    if (parameter == OutDtype) {
      for_each_argument(op, [&](Parameter other, size_t index) {
        if (other == Out) word.integer = int64_t(facts(arguments[index].dtype()).acl);
      });
    } else if (is_supplied(parameter)) {
      decline_if(is_captured() && (parameter == Seed || parameter == UnsignedSeed),
                 "a graph would repeat its random numbers");
      step.repeatable &= parameter < Seed;  // an executor holds its seed and offset
    } else if (const Arg& argument = *next++; parameter <= AuxList) {
      extent = record_tensors(op, parameter, argument, flat_index);
    } else if (parameter == Scalar || parameter == Scalars) {
      extent = record_numbers(parameter, argument);
      ++flat_index;
    } else if (is_descriptor(parameter)) {
      extent = argument.is_absent() ? Program::Extent{.absent = true} : record_integers(argument);
      if (parameter == Axes && extent.count == 0) {
        extent = record_integers(program_.bindings_[step.first_binding].tensor.axes());
      }
    } else if (parameter == Text) {
      word.text = argument.value_.string;
    } else if (parameter == Float || parameter == Double) {
      word.real = Value(argument.value_).real();
    } else {
      word.integer = Value(argument.value_).integer();
    }
    program_.words_.push_back(word);
    program_.extents_.push_back(extent);
  }
  step.end_binding = program_.bindings_.size();
  program_.steps_.push_back(step);
}

void Plan::record_tensor(const Operator& op, const Tensor& tensor, uint32_t flat_index) {
  if (!facts(tensor.dtype).size) stop(DH_DECLINED, "%s does not take this dtype", op.name());
  Tensor& bound = program_.bindings_.emplace_back(nullptr, nullptr, flat_index, tensor).tensor;
  if (tensor.numel() == 0) {
    bound.slot = kNoAddress;
    bound.offset = bound.storage_bytes = 0;
  }
}

Program::Extent Plan::record_tensors(const Operator& op, Parameter parameter, const Arg& argument,
                                     uint32_t& flat_index) {
  uint32_t first = program_.bindings_.size();
  if (argument.is_absent()) {
    ++flat_index;
    return {.absent = true};
  }
  if (argument.source_ == Arg::kTensors) {
    for (const Tensor& tensor : std::span(argument.tensors_, argument.count_)) {
      record_tensor(op, tensor, flat_index++);
    }
  } else if (Value value(argument.value_); is_list(parameter)) {
    for (int index = 0; index < value.size(); ++index) {
      record_tensor(op, value[index].tensor(), flat_index++);
    }
  } else {
    record_tensor(op, value.tensor(), flat_index++);
  }
  return {first, uint32_t(program_.bindings_.size() - first)};
}

Program::Extent Plan::record_numbers(Parameter parameter, const Arg& argument) {
  if (argument.is_absent()) return {.absent = true};
  const dh_value& value = argument.value_;
  std::span items =
      parameter == Scalar ? std::span(&value, 1) : std::span(value.items, value.length);
  uint32_t first = program_.numbers_.size();
  program_.numbers_.insert(program_.numbers_.end(), items.begin(), items.end());
  return {first, uint32_t(items.size())};
}

Program::Extent Plan::record_integers(const Arg& argument) {
  std::vector<int64_t>& integers = program_.integers_;
  uint32_t first = integers.size();
  if (argument.source_ == Arg::kIntegers) {
    integers.insert(integers.end(), argument.integers_, argument.integers_ + argument.count_);
  } else if (Value value(argument.value_); value.is_number()) {
    integers.push_back(value.integer());
  } else {
    for (int index = 0; index < value.size(); ++index) integers.push_back(value[index].integer());
  }
  return {first, uint32_t(integers.size() - first)};
}

Tensor Plan::allocate(const Program::Allocation& allocation) {
  int32_t slot = program_.slot_count_ + program_.allocations_.size();
  program_.allocations_.push_back(allocation);
  // Negative storage numbers cannot meet the core's.
  return {.slot = slot,
          .storage = kNoAddress - slot,
          .dtype = allocation.dtype,
          .storage_bytes = allocation.sizes.product() * facts(allocation.dtype).size,
          .sizes = allocation.sizes,
          .strides = contiguous_strides(allocation.sizes)};
}

Tensor Plan::scratch(dh_dtype dtype, const Dims& sizes) {
  size_t offset = program_.scratch_size_;
  size_t bytes = sizes.product() * facts(dtype).size + kScratchPadding;
  program_.scratch_size_ += (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
  return allocate({Program::Allocation::kScratch, offset, dtype, sizes});
}

Tensor Plan::make_output(dh_dtype dtype, const Dims& sizes) {
  return allocate({made_outputs_++, 0, dtype, sizes});
}

std::pair<Tensor, Tensor> Plan::generator_in_graph() {
  Tensor seed = allocate({Program::Allocation::kSeed, 0, DH_INT64, {1}});
  return {seed, allocate({Program::Allocation::kOffset, 0, DH_INT64, {1}})};
}

void Plan::return_flag(const Tensor& flag) {
  decline_if(is_captured(), "it has to wait for the card");
  program_.flag_slot_ = flag.slot;
}

void Plan::shrink(const Tensor& output, const Tensor& written) {
  decline_if(is_captured(), "the size of its result depends on data");
  const auto& bindings = program_.bindings_;
  auto found = std::find_if(bindings.rbegin(), bindings.rend(), [&](const auto& binding) {
    return binding.tensor.storage == written.storage;
  });
  program_.shrinks_.push_back({program_.allocations_[output.slot - program_.slot_count_].output,
                               output.dtype, uint32_t(bindings.rend() - found - 1)});
  program_.steps_.back().repeatable = false;
}

void Plan::fill(const Tensor& tensor, Arg number) {
  if (tensor.numel() != 0) call(InplaceFillScalar, {tensor, number});
}

Tensor Plan::full(dh_dtype dtype, const Dims& sizes, Arg number) {
  Tensor result = scratch(dtype, sizes);
  fill(result, number);
  return result;
}

void Plan::copy(const Tensor& to, const Tensor& from) {
  if (to && to.numel() != 0 && !to.is_same_view(from)) call(InplaceCopy, {to, from});
}

// CANN rounds the number to float16 for a tensor of that dtype. Within float16's normal range that
// costs at most the result's last place. A loss scale of 65536 would become infinite.
void Plan::scale(const Tensor& to, const Tensor& from, Arg number, const Operator* op) {
  if (!to.is(kF16 | kBf16)) return call_listed(op, {from, number, to});
  // It rounds an integer divisor to bfloat16, but not a real one.
  double real = Value(number.value_).real(), size = std::abs(real);
  if (to.is(kBf16)) return call_listed(op, {from, real, to});
  if (size == 0 || (size >= 0x1p-14 && size <= 65504)) return call_listed(op, {from, number, to});
  Tensor wide = as(DH_FLOAT32, from), result = scratch(DH_FLOAT32, to.sizes);
  call_listed(op, {wide, number, result});
  copy(to, result);
}

Tensor Plan::staged(dh_dtype dtype, const Tensor& out) {
  return !out || out.dtype == dtype ? out : scratch(dtype, out.sizes);
}

Tensor Plan::staged_indices(const Tensor& out, int64_t extent) {
  decline_if(extent > INT32_MAX, "CANN's indices are int32, and would overflow");
  return staged(DH_INT32, out);
}

Tensor Plan::as(dh_dtype dtype, const Tensor& tensor) {
  Tensor result = staged(dtype, tensor);
  copy(result, tensor);
  return result;
}

Tensor Plan::contiguous(const Tensor& tensor) {
  if (!tensor || tensor.is_contiguous()) return tensor;
  Tensor result = scratch_like(tensor);
  copy(result, tensor);
  return result;
}

}  // namespace npu
