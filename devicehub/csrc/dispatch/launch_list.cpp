#include "dispatch/launch_list.h"

#include "dispatch/routes.h"
#include "runtime/copy_bytes.h"
#include "storage/lazy_clone.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

using Region = LaunchList::Region;
using OutputKind = LaunchList::Output::Kind;

// The arena is held for the whole run, so large temporaries would raise the peak. Beside their
// kernels, allocating them costs nothing.
constexpr size_t kLargestInArena = kLargestSmallBlock;

size_t arena_share(const Region& region) {
  return (region.bytes + backend.allocator.padding + kBlockAlignment - 1) / kBlockAlignment *
         kBlockAlignment;
}

// Puts each in the lowest gap among those that are alive when it starts. Gives the bytes needed.
size_t lay_out_arena(std::vector<Region*> regions) {
  std::ranges::stable_sort(regions, {}, &Region::first_step);
  std::map<size_t, const Region*> alive;
  size_t end = 0;
  for (Region* region : regions) {
    std::erase_if(alive,
                  [&](const auto& each) { return each.second->last_step < region->first_step; });
    size_t offset = 0;
    for (const auto& [start, other] : alive) {
      if (offset + arena_share(*region) <= start) break;
      offset = start + arena_share(*other);
    }
    region->arena_offset = offset;
    alive[offset] = region;
    end = std::max(end, offset + arena_share(*region));
  }
  return end;
}

class ListRun {
 public:
  ListRun(const LaunchList& list, const Stack& inputs)
      : list_(list),
        arena_(allocate(list.card, list.arena_bytes)),
        memory_(list.regions.size()),
        starts_(list.regions.size()) {
    for (size_t i = 0; i < list.regions.size(); ++i) {
      const Region& region = list.regions[i];
      if (region.arena_offset) starts_[i] = static_cast<char*>(arena_.get()) + *region.arena_offset;
      if (region.input < 0 || region.first_step < 0) continue;
      const c10::Storage& storage = inputs[region.input].toTensor().storage();
      if (region.written && lazy_reference_count) materialize(storage);
      hold(i, storage);
    }
  }

  void take(const LaunchList::Step& step) {
    for (int region : step.allocated_before) allocate_region(region);
    c10::SmallVector<void*, 8> addresses;
    for (const auto [region, offset] : step.places)
      addresses.push_back(region < 0 ? nullptr : starts_[region] + offset);
    const Stream stream = Stream::current(list_.card);
    if (step.plan) {
      launch(step, addresses.data());
    } else if (step.constant.empty()) {
      copy_bytes(addresses[0], addresses[1], step.bytes, DH_ON_DEVICE, stream, false);
    } else {
      copy_bytes(addresses[0], step.constant.data(), step.bytes, DH_TO_DEVICE, stream, true);
    }
    for (int region : step.freed_after) memory_[region] = {};
  }

  at::Tensor result(const LaunchList::Output& output) {
    const Spec& spec = output.spec;
    const int region = output.index;
    if (region >= 0 && !memory_[region]) allocate_region(region);
    const c10::Storage storage = region < 0 ? new_storage(list_.card, 0) : memory_[region];
    storage.set_nbytes(output.storage_bytes);
    at::Tensor tensor = tensor_on(storage, c10::scalarTypeToTypeMeta(spec.dtype), spec.sizes,
                                  spec.strides, output.offset);
    // Autograd must notice a write to one result in those that share its memory.
    if (region >= 0 && !tensor.is_inference()) {
      c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
      impl.set_version_counter(versions_.emplace(region, impl.version_counter()).first->second);
    }
    return tensor;
  }

 private:
  void hold(size_t region, c10::Storage storage) {
    starts_[region] = static_cast<char*>(storage.data_ptr().get());
    memory_[region] = std::move(storage);
  }

  void allocate_region(int region) {
    hold(region, new_storage(list_.card, list_.regions[region].bytes));
  }

  void launch(const LaunchList::Step& step, void* const* addresses) {
    Tensors made;
    c10::IValue number;
    step.plan->kernel->run(*step.op, nullptr, addresses, made, number);
    const auto is_as_recorded = [](const at::Tensor& tensor, const auto& recorded) {
      return tensor.scalar_type() == recorded.second.dtype &&
             tensor.sizes() == recorded.second.sizes;
    };
    TORCH_CHECK(std::ranges::equal(made, step.made, is_as_recorded), "The kernel for ",
                step.description, " made results of other shapes than in an earlier call of this ",
                "compiled function. Its fake-tensor rule must say that they depend on values.");
    for (size_t i = 0; i < made.size(); ++i) {
      if (step.made[i].first >= 0) hold(step.made[i].first, made[i].storage());
    }
  }

  const LaunchList& list_;
  c10::DataPtr arena_;
  std::vector<c10::Storage> memory_;
  std::vector<char*> starts_;
  ska::flat_hash_map<int, c10::VariableVersion> versions_;
};

c10::IValue result_from_inputs(const LaunchList::Output& output, const Stack& inputs) {
  if (output.kind == OutputKind::kInput) return inputs[output.index];
  if (output.kind != OutputKind::kViewOfInput && output.kind != OutputKind::kDetachedInput)
    return output.constant;
  const at::Tensor& input = inputs[output.index].toTensor();
  return (output.kind == OutputKind::kDetachedInput ? input.detach() : input)
      .as_strided(output.spec.sizes, output.spec.strides, output.offset);
}

}  // namespace

void LaunchList::plan_memory() {
  std::vector<Region*> small;
  for (size_t i = 0; i < regions.size(); ++i) {
    Region& region = regions[i];
    if (region.first_step < 0) continue;
    const bool is_ours = region.input < 0 && !region.made_by_kernel;
    if (is_ours && !region.returned && region.bytes <= kLargestInArena) {
      small.push_back(&region);
      continue;
    }
    if (is_ours) steps[region.first_step].allocated_before.push_back(i);
    if (!region.returned) steps[region.last_step].freed_after.push_back(i);
  }
  arena_bytes = lay_out_arena(std::move(small));
}

Stack LaunchList::run(Stack inputs) const {
  const OnCard on_card(card);
  ListRun run(*this, inputs);
  for (int input : changed_inputs) inputs[input].toTensor().unsafeGetTensorImpl()->bump_version();
  Stack results;
  results.reserve(outputs.size());
  for (const Output& output : outputs) results.push_back(result_from_inputs(output, inputs));
  inputs.clear();

  for (const Step& step : steps)
    naming_failures([&] { run.take(step); }, [&] { return step.description; });
  for (const auto& [op, route] : routes) count_route(*op, route);

  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].kind == OutputKind::kNew) results[i] = run.result(outputs[i]);
    if (outputs[i].kind == OutputKind::kEarlierOutput) results[i] = results[outputs[i].index];
  }
  return results;
}

}  // namespace devicehub
