#include "opapi/frame.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "opapi/formats.h"

namespace emulator {
namespace {

// Kernels run on a client's thread, in whatever state that is: under autocast, a dispatch mode or
// the profiler. None of it may reach them.
class PlainAten : c10::WarningHandler {
  void process(const c10::Warning&) override {}

  static c10::impl::LocalDispatchKeySet keys() {
    c10::impl::PODLocalDispatchKeySet keys{};
    keys.set_included(c10::DispatchKeySet(c10::DispatchKey::BackendSelect));
    keys.set_excluded(c10::autocast_dispatch_keyset |
                      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks);
    return keys;
  }

  c10::impl::ForceDispatchKeyGuard keys_{keys()};
  c10::AutoGradMode no_grad_{false};
  at::DisableRecordFunctionGuard unrecorded_;
  c10::WarningUtils::WarningHandlerGuard quiet_{this};
};

at::ScalarType widened(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 ? at::kFloat : dtype;
}

void checkShape(at::IntArrayRef given, at::IntArrayRef computed) {
  require(given == computed, kRefused, "an output has shape ", given.vec(), ", not ",
          computed.vec());
}

}  // namespace

at::ScalarType scalarType(DataType dtype) {
  switch (dtype) {
    case kFloat:
      return at::kFloat;
    case kFloat16:
      return at::kHalf;
    case kBFloat16:
      return at::kBFloat16;
    case kDouble:
      return at::kDouble;
    case kInt8:
      return at::kChar;
    case kInt16:
      return at::kShort;
    case kInt32:
      return at::kInt;
    case kInt64:
      return at::kLong;
    case kUInt8:
      return at::kByte;
    case kUInt16:
      return at::kUInt16;
    case kUInt32:
      return at::kUInt32;
    case kUInt64:
      return at::kUInt64;
    case kBool:
      return at::kBool;
    case kComplex32:
      return at::kComplexHalf;
    case kComplex64:
      return at::kComplexFloat;
    case kComplex128:
      return at::kComplexDouble;
    default:
      fail(kRefused, "data type ", dtype, " is not emulated");
  }
}

Tensor alias(Stored stored) {
  const Layout& layout = stored.layout;
  const at::TensorOptions options(scalarType(layout.dtype));
  if (layout.numel() == 0) return at::empty(layout.shape, options);
  return at::for_blob(stored.memory + layout.offset * itemSize(layout.dtype), layout.shape)
      .strides(layout.strides)
      .options(options)
      .target_device(at::Device(at::kCPU))
      .make_tensor();
}

Frame::Frame(const Call& call, std::span<char* const> memory)
    : call_(call), memory_(memory), slots_(memory.size()) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Parameter& parameter = call.op->parameters[i];
    for (const int index : call.arguments[i].tensors) {
      if (index == Argument::kAbsent || parameter.raw) continue;
      const Stored stored{call.tensors[index], memory[index]};
      const Tensor target = isPrivate(stored.layout.format) ? unpack(stored) : alias(stored);
      const at::ScalarType dtype = target.scalar_type();
      const bool widen = call.op->limits.widens && widened(dtype) != dtype;
      slots_[index] = {target, widen ? target.to(at::kFloat) : target, parameter.role};
    }
  }
}

const Argument& Frame::argument(size_t position) const {
  const int output = call_.op->output_position;
  if (output < 0 || position < size_t(output)) return call_.arguments[position];
  return call_.arguments[position == size_t(output) ? 0 : position - 1];
}

const Tensor& Frame::tensor(size_t position) const {
  static const Tensor absent;
  const Argument& given = argument(position);
  return given.present ? slots_[given.tensors[0]].working : absent;
}

Tensors Frame::list(size_t position) const {
  Tensors members;
  for (const int index : argument(position).tensors) {
    members.push_back(index == Argument::kAbsent ? Tensor() : slots_[index].working);
  }
  return members;
}

Stored Frame::stored(size_t position) const {
  const int index = argument(position).tensors[0];
  return {call_.tensors[index], memory_[index]};
}

std::vector<at::Scalar> Frame::scalars(size_t position) const {
  std::vector<at::Scalar> result;
  for (const Number& number : argument(position).numbers) {
    const auto value = number.value();
    if (const auto* complex = std::get_if<std::complex<double>>(&value)) {
      result.emplace_back(c10::complex<double>(*complex));
    } else if (const bool* flag = std::get_if<bool>(&value)) {
      result.emplace_back(*flag);
    } else if (const double* real = std::get_if<double>(&value)) {
      result.emplace_back(*real);
    } else {
      result.emplace_back(std::get<int64_t>(value));
    }
  }
  return result;
}

at::ScalarType Frame::dtype(size_t position) const {
  const at::ScalarType given = scalarType(DataType(argument(position).word.integer));
  return call_.op->limits.widens ? widened(given) : given;
}

void Frame::deliver(std::span<const Tensor> results) {
  const auto parameters = call_.op->parameters;
  std::vector<int> outputs;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].role != Role::kWritten && parameters[i].role != Role::kSized) continue;
    const Argument& given = call_.arguments[i];
    if (!given.present) outputs.push_back(Argument::kAbsent);
    outputs.insert(outputs.end(), given.tensors.begin(), given.tensors.end());
  }
  if (outputs.empty()) outputs = call_.arguments[0].tensors;
  require(outputs.size() == results.size(), kRefused, "there are ", outputs.size(), " outputs for ",
          results.size(), " results");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] == Argument::kAbsent) continue;
    Slot& slot = slots_[outputs[i]];
    const Tensor& result = results[i];
    if (slot.role == Role::kSized)
      sized_.push_back((result.defined() ? result : slot.target).sizes().vec());
    if (!result.defined() || result.is_same(slot.working)) continue;
    require(c10::canCast(result.scalar_type(), slot.target.scalar_type()), kRefused, "a ",
            c10::toString(result.scalar_type()), " result cannot go into a ",
            c10::toString(slot.target.scalar_type()), " output");
    if (slot.role == Role::kSized) {
      require(result.numel() <= slot.target.numel(), kRefused, "an output has no room for ",
              result.sizes().vec());
      slot.target.view(-1).narrow(0, 0, result.numel()).view(result.sizes()).copy_(result);
    } else {
      checkShape(slot.target.sizes(), result.sizes());
      slot.target.copy_(result);
    }
    slot.working = slot.target;
  }
}

std::vector<Shape> runKernel(const Call& call, std::span<char* const> memory) try {
  const PlainAten plain;
  Frame frame(call, memory);
  const bool nothing_to_write = std::ranges::all_of(frame.slots_, [](const Frame::Slot& slot) {
    return slot.target.defined() &&
           (slot.role == Role::kRead || (slot.role != Role::kSized && slot.target.numel() == 0));
  });
  if (nothing_to_write) return {};
  call.op->invoke(call.op->kernel, frame);
  for (size_t i = 0; i < frame.slots_.size(); ++i) {
    const Frame::Slot& slot = frame.slots_[i];
    if (slot.role == Role::kRead) continue;
    // ATen's out= functions resize what a card would refuse.
    checkShape(call.tensors[i].shape, slot.working.sizes());
    if (!slot.working.is_same(slot.target)) slot.target.copy_(slot.working);
    if (isPrivate(call.tensors[i].format)) pack(slot.target, {call.tensors[i], memory[i]});
  }
  return std::move(frame.sized_);
} catch (const c10::Error& error) {
  fail(kKernelFault, error.what_without_backtrace());
}

}  // namespace emulator
