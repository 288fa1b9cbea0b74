// What the core knows of one operator overload: its variants, its kernels and its route counts.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <devicehub/plugin.h>

#include <atomic>
#include <mutex>

#include "shape_rules/rules.h"

namespace devicehub {

using Stack = torch::jit::Stack;

enum class Route { kNative, kDecomposed, kFallback };

// The operators that the core plans in a way of their own.
enum class Family { kOther, kCopy, kRepack, kCat, kForeach, kRange, kScale, kConvolution };

// torch's composite kernels for these only raise on a plugin device.
extern const std::vector<std::string> kCpuOnlyComposites;

struct Kernel {
  dh_table table;
  dh_kernel entry;
  const dh_kernel* address;  // of the plugin's own entry, which may be a part of something larger
  bool takes(uint32_t flag) const { return entry.flags & flag; }
};

struct Operator {
  Operator(c10::OperatorHandle handle, bool sparse);

  // The traits are worked out on first use, which keeps activation quick.
  Operator& resolved() {
    if (!resolved_.load(std::memory_order_acquire)) [[unlikely]] {
      resolve();
    }
    return *this;
  }

  const c10::FunctionSchema& schema() const { return handle.schema(); }
  bool is_out() const { return input_count < argument_count; }
  bool writes(size_t argument) const {
    return std::find(written.begin(), written.end(), argument) != written.end();
  }

  const c10::OperatorHandle handle;
  const std::string name;
  const bool sparse;  // this entry serves calls that have a sparse or nested argument
  std::vector<Kernel> kernels;

  size_t argument_count = 0;
  size_t input_count = 0;            // all but the `out=` arguments
  std::vector<size_t> written;       // arguments
  std::vector<size_t> destinations;  // those of `written` that receive the results
  std::vector<int> returned;         // for each return, the argument that it is, or -1
  Operator* functional = nullptr;    // itself, or the variant with the same inputs, or null
  Operator* served_by = nullptr;     // whose kernels run for it: itself, `functional` or null
  Rule rule = nullptr;
  int dtype_from_destination = -1;  // the `dtype` argument that defaults to the destination's
  uint64_t number_arguments = 0;    // a bit for each Scalar, or list of them
  uint64_t selectors = 0;           // a bit for each condition or mask, which keeps its own dtype
  uint64_t kept_apart = 0;          // a bit for each input that no destination may be
  uint64_t cuda_dtypes = 0;  // a bit for each dtype that CUDA's kernel has and the CPU's lacks
  Family family = Family::kOther;
  bool returns_one_tensor = false;
  bool pointwise = false;
  bool structured = false;  // torch's composite kernel only checks, allocates and calls `.out`
  bool composite = false;   // torch can write it in other operators
  bool runs_on_cpu = false;
  bool waits = false;  // for values, which its result or its shape depends on
  bool decomposed_by_plugin = false;

  // Rises while its new signatures keep coming back: see PlanCache::is_worth_keeping.
  std::atomic<int> recurrence = 0;

  std::array<std::atomic<uint64_t>, 3> counts{};
  std::atomic<bool> warned = false;

 private:
  void resolve();
  std::atomic<bool> resolved_ = false;
};

// `names` are separated by spaces.
bool is_listed(std::string_view name, std::string_view names);

std::optional<c10::OperatorHandle> find_handle(const std::string& name);

// Entries are never destroyed.
Operator& operator_for(const c10::OperatorHandle& handle, bool sparse = false);
Operator& operator_named(const std::string& name);
std::vector<Operator*> known_operators();

// The in-place and `out=` overloads with the same inputs as a functional one.
std::vector<c10::OperatorHandle> variants_of(const c10::OperatorHandle& functional);

// Operators called on a kernel's behalf are not seen by autograd or a trace, nor cast by autocast.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset |
                                           c10::DispatchKeySet(c10::DispatchKey::Tracer)};
};

// Runs torch's composite kernel for the operator.
void call_composite(const Operator& op, Stack& stack);

}  // namespace devicehub
