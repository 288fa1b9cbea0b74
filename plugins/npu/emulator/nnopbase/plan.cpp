// Phase one: refuse what an A2 refuses, and copy the arguments out of their descriptors.
#include <algorithm>

#include "nnopbase/cache.h"
#include "runtime/memory.h"

namespace emulator {
namespace {

constexpr int64_t kMostAxes = 8;
constexpr size_t kLongestGeneratedList = 256;
// A card makes strided tensors contiguous in the workspace. Here it is only checked and spoilt.
constexpr uint64_t kWorkspaceBytes = 1024;

void checkTensor(const TensorHandle& tensor, const Operator& op, int position, size_t argument) {
  const Limits& limits = op.limits;
  const Layout& layout = tensor.layout;
  const auto refuse = [&](const auto&... reason) {
    fail(kRefused, "argument ", argument, " (", nameOf(layout.dtype), " ", layout.shape, ") ",
         reason...);
  };
  // A tensor of shape [0] stands for an absent one, whatever its dtype.
  if (position > 0 && layout.rank() == 1 && layout.shape[0] == 0) return;
  if (!(limits.dtypesAt(position) & only(layout.dtype))) {
    refuse("must have a dtype among ", namesOf(limits.dtypesAt(position)));
  }
  const int64_t least = position ? 0 : limits.least_rank;
  const int64_t most = position ? std::max<int64_t>(kMostAxes, limits.most_rank) : limits.most_rank;
  if (layout.rank() < least || layout.rank() > most) {
    refuse("must have ", least, " to ", most, " dimensions");
  }
  if (isPrivate(layout.format) && !(limits.private_positions >> position & 1)) {
    refuse("cannot be in format ", nameOf(layout.format));
  }
  if (limits.dense_positions >> position & 1 && !layout.contiguous()) refuse("must be contiguous");
  if (limits.isGenerated() && op.parameters[argument].role == Role::kWritten &&
      !layout.contiguous()) {
    refuse("must be contiguous: a card would write it as if it were");
  }
  if (!settings.computes()) return;
  const auto negative = [](int64_t number) { return number < 0; };
  if (layout.offset < 0 || std::ranges::any_of(layout.shape, negative) ||
      std::ranges::any_of(layout.strides, negative)) {
    refuse("has a negative size, stride or offset");
  }
  if (layout.extent() > product(layout.storage_shape)) {
    refuse("reaches beyond its storage of ", layout.storage_shape);
  }
  // CANN's documents ask for 32 bytes, but it does not check, and torch_npu's fused optimisers pass
  // addresses that are aligned only to an element.
  const int64_t alignment = settings.late ? 32 : itemSize(layout.dtype);
  if (layout.numel() > 0) checkAddress(tensor.address, alignment);
}

void bindTensors(Executor& executor, const Word* words) {
  const Operator& op = *executor.op;
  int position = 0;
  for (uint16_t i = 0; i < op.parameters.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    const auto bind = [&](TensorHandle& tensor, uint16_t member) {
      checkTensor(tensor, op, position, i);
      executor.bindings.push_back({&tensor, tensor.life(), tensor.address, i, member});
    };
    if (parameter.kind <= Kind::kString && !words[i].pointer) {
      require(parameter.optional, kNullPointer, "argument ", i, " is null");
    } else if (parameter.kind == Kind::kTensor) {
      bind(handle<TensorHandle>(words[i]), 0);
    } else if (parameter.kind == Kind::kTensorList) {
      const auto& members = handle<TensorListHandle>(words[i]).items;
      require(members.size() <= kLongestGeneratedList || !op.limits.isGenerated(), kRefused,
              "argument ", i, " has more than ", kLongestGeneratedList, " members");
      for (size_t member = 0; member < members.size(); ++member) {
        if (members[member] || !parameter.optional)
          bind(TensorHandle::get(members[member]), member);
      }
    }
    position += parameter.holdsTensors();
  }
}

Argument copyArgument(Kind kind, Word word, std::vector<Layout>& tensors) {
  Argument argument;
  const auto addTensor = [&](const TensorHandle* tensor) {
    argument.tensors.push_back(tensor ? tensors.size() : Argument::kAbsent);
    if (tensor) tensors.push_back(tensor->layout);
  };
  if (kind > Kind::kString) {
    argument.word = word;
  } else if (!word.pointer) {
    argument.present = false;
  } else if (kind == Kind::kTensor) {
    addTensor(&handle<TensorHandle>(word));
  } else if (kind == Kind::kTensorList) {
    std::ranges::for_each(handle<TensorListHandle>(word).items, addTensor);
  } else if (kind == Kind::kScalar) {
    argument.numbers = {handle<ScalarHandle>(word).number};
  } else if (kind == Kind::kScalarList) {
    for (const ScalarHandle* scalar : handle<ScalarListHandle>(word).items) {
      argument.numbers.push_back(ScalarHandle::get(scalar).number);
    }
  } else if (kind == Kind::kIntArray) {
    argument.integers = handle<IntArrayHandle>(word).items;
  } else if (kind == Kind::kBoolArray) {
    const auto& flags = handle<BoolArrayHandle>(word).items;
    argument.integers.assign(flags.begin(), flags.end());
  } else {
    argument.string = static_cast<const char*>(word.pointer);
  }
  return argument;
}

std::shared_ptr<Call> copyCall(const Operator& op, const Word* words) {
  auto call = std::make_shared<Call>(Call{&op});
  call->arguments.reserve(op.parameters.size());
  for (size_t i = 0; i < op.parameters.size(); ++i) {
    call->arguments.push_back(copyArgument(op.parameters[i].kind, words[i], call->tensors));
  }
  if (settings.computes() && !std::ranges::all_of(call->tensors, &Layout::contiguous)) {
    call->workspace = kWorkspaceBytes;
  }
  return call;
}

bool runsOnce(const Executor& executor) {
  const Limits& limits = executor.op->limits;
  if (limits.isGenerated() || executor.bindings.empty()) return false;
  const TensorHandle& first = *executor.bindings.front().descriptor;
  const TensorHandle& last = *executor.bindings.back().descriptor;
  const bool copies_onto_itself = first.address == last.address &&
                                  first.layout.offset == last.layout.offset &&
                                  std::string_view(executor.op->name) == "aclnnInplaceCopy";
  return copies_onto_itself || executor.sizesOutputs() ||
         limits.ai_cpu_dtypes & only(first.layout.dtype) ||
         (limits.unrepeatable && limits.unrepeatable(*executor.call));
}

}  // namespace

void checkAddress(const void* address, uintptr_t alignment) {
  require(onDevice(address), kRefused, address, " is not a device address");
  require(reinterpret_cast<uintptr_t>(address) % alignment == 0, kRefused, address,
          " is not a multiple of ", alignment, ": a view's position belongs in its offset");
}

int plan(const Operator& op, const Word* words, uint64_t* workspace, Executor** result) noexcept {
  return api(op.phase_one_name, [&] {
    require(workspace && result, kNullPointer, "nowhere to put the executor");
    *workspace = 0;
    *result = nullptr;
    OwnedExecutor executor(Executor::make(op, nullptr));
    bindTensors(*executor, words);
    const bool cached = lookUp(*executor, words);
    spend(cached ? kCachedPlanCost : kPlanCost);
    if (settings.computes() || tracing() || (op.limits.unrepeatable && !cached)) {
      executor->call = copyCall(op, words);
    }
    if (tracing()) {
      traceMembers(text("\"args\":", describe(*executor->call), cached ? ",\"cached\":true" : ""));
    }
    try {
      for (const Rule rule : op.limits.rules) {
        if (rule && settings.computes()) rule(*executor->call);
      }
    } catch (NoExecutor) {
      return;
    }
    executor->runs_once = !cached && runsOnce(*executor);
    keepUnderAnnouncedKey(*executor);
    *workspace = executor->workspace();
    *result = executor.release();
  });
}

}  // namespace emulator
