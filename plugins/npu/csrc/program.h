// A recorded sequence of aclnn calls, and its launch.
#pragma once

#include <vector>

#include "aclnn.h"
#include "launch_queue.h"

namespace npu {

// Plan records into it. A program that the core keeps holds on to its descriptors and executors, so
// that a further run costs only a rebind for each address that moved, and the launches.
class Program {
 public:
  ~Program() { release_descriptors(); }

  void run(dh_launch& launch);
  void reset(const dh_call& call, const char* op);
  void release_descriptors();

 private:
  friend class Plan;

  // A tensor argument of a step.
  struct Binding {
    void* address;
    acl::Tensor* handle;
    // As a generated executor counts, whose inputs all precede its outputs: one for each tensor,
    // absent or in a list, and one for a scalar or a whole list of them. Other executors ignore it.
    uint32_t flat_index;
    Tensor tensor;
  };

  // A range in the pool that suits the parameter: bindings_, numbers_ or integers_.
  struct Extent {
    uint32_t first;
    uint32_t count;
    bool absent;
  };

  struct Step {
    acl::Executor* executor = nullptr;
    uint64_t workspace_size = 0;
    Operator::Functions functions;
    uint32_t first_binding;
    uint32_t end_binding;
    uint32_t first_word;
    bool repeatable;  // worth asking CANN; false once it has refused
    bool kept = false;
    bool described = false;
    const Operator* op;
  };

  // A tensor that the program allocates on each run: part of the scratch, or an output.
  struct Allocation {
    enum : int32_t { kScratch = -1, kSeed = -2, kOffset = -3 };
    int32_t output;  // or one of those
    size_t scratch_offset;
    dh_dtype dtype;
    Dims sizes;
  };

  // An output whose real shape CANN writes into the descriptor of a binding.
  struct Shrink {
    int32_t output;
    dh_dtype dtype;
    uint32_t binding;
  };

  struct Launch;

  void run_steps(dh_launch& launch);
  void* const* allocate(dh_launch& launch);
  void launch_kept(const Step& step, const Launch& call, void* const* addresses);
  void make_executor(Step& step, void* const* addresses, dh_launch& launch);
  void describe(Step& step, void* const* addresses, dh_launch& launch);
  void* describe_parameter(Parameter parameter, Extent extent, void* const* addresses);
  void run_phase_one(Step& step, bool bypass_cache);
  void read_results(dh_launch& launch, void* const* addresses);
  void release(Step& step);

  Origin origin_;  // of the latest run
  std::vector<Step> steps_;
  std::vector<Binding> bindings_;
  std::vector<Word> words_;
  std::vector<Extent> extents_;  // parallel to words_
  std::vector<dh_value> numbers_;
  std::vector<int64_t> integers_;
  std::vector<Allocation> allocations_;
  std::vector<void*> addresses_;
  std::vector<Shrink> shrinks_;
  size_t scratch_size_ = 0;
  uint64_t offset_in_graph_ = 0;
  int32_t slot_count_ = 0;
  int32_t flag_slot_ = Tensor::kAbsent;  // holds the bool that the operator returns
  bool reused_ = false;
  bool deterministic_ = false;
};

}  // namespace npu
