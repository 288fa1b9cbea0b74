#include "program.h"

#include <algorithm>
#include <memory>
#include <mutex>

#include "cann.h"
#include "device.h"
#include "errors.h"

namespace npu {
namespace {

using Clock = std::chrono::steady_clock;

// What torch_npu adds to the generator's offset for one operator on an A2, whatever its size.
constexpr uint64_t kRandomIncrement = 12;

// CANN's cubeMathType: the precision that the matrix unit may use for float32.
enum class CubeMath : int8_t { kKeepDtype = 0, kHf32 = 3 };

// The defaults are torch_npu's. CANN documents no exact float32 convolution.
std::atomic<CubeMath> matmul_math{CubeMath::kKeepDtype};
std::atomic<CubeMath> convolution_math{CubeMath::kHf32};

std::atomic<bool> keeps_executors{true};
std::mutex phase_one_mutex;

template <class Handle>
Handle* made(Handle* handle, const char* call) {
  if (!handle) stop_for_cann(DH_FAILED, 0, call);
  return handle;
}

acl::Format format_by_rank(int rank) {
  switch (rank) {
    case 3:
      return acl::Format::kNcl;
    case 4:
      return acl::Format::kNchw;
    case 5:
      return acl::Format::kNcdhw;
    default:
      return acl::Format::kNd;
  }
}

acl::Tensor* describe_tensor(const Tensor& tensor, void* address) {
  acl::Format format =
      tensor.format == acl::Format::kUndefined ? format_by_rank(tensor.rank()) : tensor.format;
  // CANN copies a view with its quick Slice kernel only if it can see the tensor that it was cut
  // from.
  int64_t storage_size = tensor.storage_bytes / facts(tensor.dtype).size;
  std::span<const int64_t> storage_sizes(&storage_size, 1);
  int64_t blocked[DH_MAX_PACKED_RANK];
  if (const dh_packing* packing = tensor.packing) {
    format = acl::Format(packing->format);
    // Pairs of int4 are packed as int8, and viewed as int32.
    int64_t& last = *(std::copy_n(packing->storage_sizes, packing->storage_rank, blocked) - 1);
    last = last * facts(packing->dtype).size / facts(tensor.dtype).size;
    storage_sizes = {blocked, size_t(packing->storage_rank)};
  }
  return made(opbase->aclCreateTensor(tensor.sizes.begin(), tensor.rank(), facts(tensor.dtype).acl,
                                      tensor.strides.begin(), tensor.offset, format,
                                      storage_sizes.data(), storage_sizes.size(), address),
              "aclCreateTensor");
}

acl::Scalar* describe_scalar(dh_value number) {
  bool flag = number.integer != 0;
  void* data = number.kind == DH_BOOLEAN ? static_cast<void*>(&flag) : &number.integer;
  acl::DataType type = number.kind == DH_BOOLEAN   ? acl::DataType::kBool
                       : number.kind == DH_INTEGER ? acl::DataType::kInt64
                       : number.kind == DH_REAL    ? acl::DataType::kDouble
                                                   : acl::DataType::kComplex128;
  return made(opbase->aclCreateScalar(data, type), "aclCreateScalar");
}

// A list owns its members, but only once it exists.
template <class Member, class Make, class Create>
void* describe_list(uint32_t count, Make make, Create create,
                    acl::Status (*destroy)(const Member*)) {
  std::vector<const Member*> members;
  members.reserve(count);
  try {
    for (uint32_t index = 0; index < count; ++index) members.push_back(make(index));
    return made(create(members.data(), count), "creating a list");
  } catch (...) {
    for (const Member* member : members) destroy(member);
    throw;
  }
}

void destroy_descriptor(Parameter parameter, void* handle) {
  if (is_tensor(parameter)) {
    opbase->aclDestroyTensor(static_cast<acl::Tensor*>(handle));
  } else if (is_list(parameter)) {
    opbase->aclDestroyTensorList(static_cast<acl::TensorList*>(handle));
  } else if (parameter == Scalar) {
    opbase->aclDestroyScalar(static_cast<acl::Scalar*>(handle));
  } else if (parameter == Scalars) {
    opbase->aclDestroyScalarList(static_cast<acl::ScalarList*>(handle));
  } else if (parameter == Flags) {
    opbase->aclDestroyBoolArray(static_cast<acl::BoolArray*>(handle));
  } else {
    opbase->aclDestroyIntArray(static_cast<acl::IntArray*>(handle));
  }
}

void* address_in(void* const* addresses, int32_t slot) {
  return slot < 0 ? nullptr : addresses[slot];
}

}  // namespace

struct Program::Launch {
  const Operator* op;
  decltype(Operator::Functions::launch) function;
  acl::Executor* executor;
  void* workspace;
  uint64_t workspace_size;
  acl::Stream stream;

  void operator()() const {
    check(function(workspace, workspace_size, executor, stream), op->name());
  }
};

void Program::reset(const dh_call& call, const char* op) {
  origin_ = {op};
  steps_.clear();
  bindings_.clear();
  words_.clear();
  extents_.clear();
  numbers_.clear();
  integers_.clear();
  allocations_.clear();
  shrinks_.clear();
  scratch_size_ = 0;
  slot_count_ = call.slot_count;
  flag_slot_ = Tensor::kAbsent;
  reused_ = call.reused;
  deterministic_ = call.modes & DH_DETERMINISTIC;
}

void Program::run(dh_launch& launch) {
  use_card(launch.card);
  origin_.card = launch.card;
  origin_.stream = launch.stream;
  if (deterministic_ || determinism_was_asked_for) [[unlikely]] {
    set_determinism(launch.card, deterministic_);
  }
  try {
    run_steps(launch);
  } catch (...) {
    release_descriptors();
    throw;
  }
}

void Program::run_steps(dh_launch& launch) {
  void* const* addresses = allocations_.empty() ? launch.addresses : allocate(launch);

  // Every step passes phase one before the first is launched, so a refusal has no side effect.
  uint64_t workspace_size = 0;
  for (Step& step : steps_) {
    if (!step.kept) [[unlikely]] {
      make_executor(step, addresses, launch);
    }
    workspace_size = std::max(workspace_size, step.workspace_size);
  }
  void* workspace = nullptr;
  if (workspace_size) check_core(launch.scratch(&launch, workspace_size, &workspace));

  bool all_kept = true;
  for (Step& step : steps_) {
    all_kept &= step.kept;
    const Launch call{step.op,
                      step.functions.launch,
                      step.executor,
                      step.workspace_size ? workspace : nullptr,
                      step.workspace_size,
                      launch.stream};
    if (step.kept) [[likely]] {
      launch_kept(step, call, addresses);
    } else {
      step.executor = nullptr;  // its launch frees it
      launch_queue.in_order(origin_, call);
    }
  }
  if (!shrinks_.empty() || flag_slot_ != Tensor::kAbsent) read_results(launch, addresses);
  if (all_kept) return;
  for (Step& step : steps_) {
    if (!step.kept) release(step);
  }
}

void* const* Program::allocate(dh_launch& launch) {
  addresses_.assign(launch.addresses, launch.addresses + slot_count_);
  void* scratch = nullptr;
  if (scratch_size_) check_core(launch.scratch(&launch, scratch_size_, &scratch));
  void* offset_word = nullptr;
  for (const Allocation& allocation : allocations_) {
    void* address = static_cast<char*>(scratch) + allocation.scratch_offset;
    if (allocation.output == Allocation::kSeed) {
      check_core(launch.random_in_graph(&launch, kRandomIncrement, &address, &offset_word,
                                        &offset_in_graph_));
    } else if (allocation.output == Allocation::kOffset) {
      address = offset_word;
    } else if (allocation.output >= 0) {
      check_core(launch.output(&launch, allocation.output, allocation.dtype,
                               allocation.sizes.size(), allocation.sizes.begin(), &address));
    }
    addresses_.push_back(address);
  }
  return addresses_.data();
}

// While the executor is kept, the addresses in its bindings belong to the thread that launches.
void Program::launch_kept(const Step& step, const Launch& call, void* const* addresses) {
  const std::span bindings(bindings_.data() + step.first_binding,
                           bindings_.data() + step.end_binding);
  const bool timed = launch_queue.wants_times();
  const auto start = timed ? Clock::now() : Clock::time_point();
  launch_queue.in_order(
      origin_, bindings.size(),
      [&](size_t index) { return address_in(addresses, bindings[index].tensor.slot); },
      [call, bindings](auto address_at) {
        for (size_t index = 0; index < bindings.size(); ++index) {
          Binding& binding = bindings[index];
          void* address = address_at(index);
          if (address == binding.address) continue;
          check(
              opbase->aclSetTensorAddr(call.executor, binding.flat_index, binding.handle, address),
              "aclSetTensorAddr");
          binding.address = address;
        }
        call();
      });
  if (timed) [[unlikely]] {
    launch_queue.add_time(Clock::now() - start);
  }
}

// CANN caches each call that it runs only once, and cannot make a hit repeatable. So a call stays
// out of that cache until it is kept. It cannot bypass the cache then: CANN would drop its record
// of the launch, and build the kernel's arguments anew each time.
void Program::make_executor(Step& step, void* const* addresses, dh_launch& launch) {
  bool may_keep = keeps_executors && step.repeatable;
  describe(step, addresses, launch);
  run_phase_one(step, may_keep && !reused_);
  if (!may_keep || !reused_) return;
  step.kept = step.repeatable =
      opbase->aclSetAclOpExecutorRepeatable(step.executor) == acl::kSuccess;
  if (step.kept) return;
  forget_cann_message();
  if (!step.op->is_generated) return;
  // A launch would not free a generated executor now, and would a hand-written one. The kind of
  // these operators depends on the release, and either can be destroyed.
  release(step);
  make_executor(step, addresses, launch);
}

void Program::describe(Step& step, void* const* addresses, dh_launch& launch) {
  uint64_t seed = 0, offset = offset_in_graph_;
  uint32_t index = step.first_word;
  step.described = true;
  for (Parameter parameter : step.op->prototype.parameters) {
    Word& word = words_[index];
    if (is_descriptor(parameter)) {
      word.handle = describe_parameter(parameter, extents_[index], addresses);
    } else if (parameter == MatmulMath || parameter == ConvolutionMath) {
      word.integer = int64_t((parameter == MatmulMath ? matmul_math : convolution_math).load());
    } else if (parameter == Seed || parameter == UnsignedSeed) {
      check_core(launch.random(&launch, kRandomIncrement, &seed, &offset));
      word.integer = seed;
    } else if (parameter == Offset || parameter == UnsignedOffset) {
      word.integer = offset;
    }
    ++index;
  }
}

void* Program::describe_parameter(Parameter parameter, Extent extent, void* const* addresses) {
  if (extent.absent) return nullptr;
  auto tensor = [&](uint32_t index) {
    Binding& binding = bindings_[extent.first + index];
    binding.address = address_in(addresses, binding.tensor.slot);
    return binding.handle = describe_tensor(binding.tensor, binding.address);
  };
  auto scalar = [&](uint32_t index) { return describe_scalar(numbers_[extent.first + index]); };

  if (is_tensor(parameter)) return tensor(0);
  if (parameter == Scalar) return scalar(0);
  if (is_list(parameter)) {
    return describe_list(extent.count, tensor, opbase->aclCreateTensorList,
                         opbase->aclDestroyTensor);
  }
  if (parameter == Scalars) {
    return describe_list(extent.count, scalar, opbase->aclCreateScalarList,
                         opbase->aclDestroyScalar);
  }
  const int64_t* integers = integers_.data() + extent.first;
  if (parameter == Flags) {
    bool flags[kMaxRank];
    std::copy_n(integers, extent.count, flags);
    return made(opbase->aclCreateBoolArray(flags, extent.count), "aclCreateBoolArray");
  }
  return made(opbase->aclCreateIntArray(integers, extent.count), "aclCreateIntArray");
}

void Program::run_phase_one(Step& step, bool bypass_cache) {
  bypass_cache &= opbase->InitPTACacheThreadLocal && opbase->UnInitPTACacheThreadLocal;
  acl::Executor* executor = nullptr;
  step.workspace_size = 0;
  std::unique_lock alone(phase_one_mutex, std::defer_lock);
  if (!step.op->is_reentrant) alone.lock();
  if (bypass_cache) opbase->InitPTACacheThreadLocal();
  acl::Status code = step.op->prototype.invoke(step.functions.phase_one, &words_[step.first_word],
                                               &step.workspace_size, &executor);
  if (bypass_cache) opbase->UnInitPTACacheThreadLocal();

  if (code != acl::kSuccess) {
    bool refused = acl::is_refusal(code) || !is_target_chip();
    stop_for_cann(refused ? DH_DECLINED : DH_FAILED, code, step.op->name(), "GetWorkspaceSize");
  }
  // A format cast answers so for a pair that it does not know.
  if (!executor) stop(DH_DECLINED, "%s made no executor", step.op->name());
  step.executor = executor;
}

void Program::read_results(dh_launch& launch, void* const* addresses) {
  synchronize(launch.card, launch.stream);
  for (auto [output, dtype, binding] : shrinks_) {
    int64_t* sizes = nullptr;
    uint64_t rank = 0;
    check(opbase->aclGetViewShape(bindings_[binding].handle, &sizes, &rank), "aclGetViewShape");
    std::unique_ptr<int64_t[]> owner(sizes);
    void* address = nullptr;
    check_core(launch.output(&launch, output, dtype, rank, sizes, &address));
  }
  if (flag_slot_ != Tensor::kAbsent) {
    uint8_t flag = 0;
    check(runtime->aclrtMemcpy(&flag, 1, addresses[flag_slot_], 1, acl::CopyKind::kDeviceToHost),
          "aclrtMemcpy");
    dh_value result{.kind = DH_BOOLEAN, .integer = flag != 0};
    launch.result(&launch, &result);
  }
}

void Program::release(Step& step) {
  if (!step.described) return;
  if (step.kept) launch_queue.flush();
  if (step.executor && opbase->aclDestroyAclOpExecutor(step.executor) != acl::kSuccess) {
    forget_cann_message();
  }
  const auto parameters = step.op->prototype.parameters;
  Word* words = &words_[step.first_word];
  const auto take_handle = [&](size_t index) {
    return is_descriptor(parameters[index]) ? std::exchange(words[index].handle, nullptr) : nullptr;
  };
  launch_queue.in_order(origin_, parameters.size(), take_handle, [parameters](auto handle_at) {
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (void* handle = handle_at(index)) destroy_descriptor(parameters[index], handle);
    }
  });
  step.executor = nullptr;
  step.kept = step.described = false;
}

void Program::release_descriptors() {
  for (Step& step : steps_) release(step);
}

NPU_EXPORT void devicehub_npu_keep_executors(bool keep) { keeps_executors = keep; }

NPU_EXPORT void devicehub_npu_allow_hf32(bool in_matmul, bool in_convolution) {
  matmul_math = in_matmul ? CubeMath::kHf32 : CubeMath::kKeepDtype;
  convolution_math = in_convolution ? CubeMath::kHf32 : CubeMath::kKeepDtype;
}

}  // namespace npu
