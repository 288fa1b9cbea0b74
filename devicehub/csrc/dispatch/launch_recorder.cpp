#include "dispatch/launch_recorder.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/util/ScopeExit.h>

#include "calls/signature.h"
#include "runtime/generator.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

constexpr size_t kLargestConstant = 64 << 10;

// Its view and its storage's address, or its value if it is a number on the host.
c10::SmallVector<uint64_t, 16> state_words(const at::Tensor& tensor) {
  c10::SmallVector<uint64_t, 16> words{reinterpret_cast<uint64_t>(storage_address(tensor)),
                                       tensor.storage().nbytes()};
  const int storage = 0;
  add_signature({tensor}, &storage, words);
  return words;
}

}  // namespace

LaunchRecorder::LaunchRecorder(const Stack& inputs, int card)
    : stream_(Stream::current(card)), host_state_(host_state()) {
  list_->card = card;
  ska::flat_hash_set<const void*> storages;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (!inputs[i].isTensor()) continue;
    const at::Tensor& tensor = inputs[i].toTensor();
    const c10::Storage& storage = tensor.storage();
    const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
    inputs_.push_back(
        {i, decltype(Input::tensor)(tensor.getIntrusivePtr()), storage.getWeakStorageImpl(),
         version, version.enabled() ? version.current_version() : 0, state_words(tensor),
         tensor.scalar_type(), tensor.requires_grad(), tensor.is_conj() || tensor.is_neg(),
         tensor.is_cpu() ? tensor : at::Tensor()});
    if (tensor.is_cpu() || !storage.data() ||
        !storages.insert(storage.unsafeGetStorageImpl()).second)
      continue;
    // An address in memory that two storages have would not say which of them is meant.
    repeatable_ &= !add_region(storage.data(), {.bytes = storage.nbytes(), .input = i});
  }
  thread_state.recorder = this;
}

std::pair<uint64_t, uint64_t> LaunchRecorder::host_state() const {
  return {thread_state.observations, default_generator(stream_.card).get_offset()};
}

bool LaunchRecorder::add_region(const void* address, const LaunchList::Region& region) {
  const auto* start = static_cast<const char*>(address);
  auto first = regions_.lower_bound(start);
  if (first != regions_.begin()) {
    const auto before = std::prev(first);
    if (before->first + list_->regions[before->second].bytes > start) first = before;
  }
  const auto end = regions_.upper_bound(start + std::max<size_t>(region.bytes, 1) - 1);
  const bool overlaps = first != end;
  regions_.erase(first, end);
  regions_[start] = static_cast<int>(list_->regions.size());
  list_->regions.push_back(region);
  return overlaps;
}

LaunchList::Place LaunchRecorder::find(const void* address) {
  if (!address) return {};
  const auto* byte = static_cast<const char*>(address);
  if (const auto after = regions_.upper_bound(byte); after != regions_.begin()) {
    const auto [start, region] = *std::prev(after);
    const auto offset = static_cast<size_t>(byte - start);
    if (offset == 0 || offset < list_->regions[region].bytes) return {region, offset};
  }
  repeatable_ = false;  // it is neither an input's nor the function's own
  return {};
}

LaunchList::Place LaunchRecorder::use(const void* address, bool writes) {
  const LaunchList::Place place = find(address);
  if (place.region < 0) return place;
  LaunchList::Region& region = list_->regions[place.region];
  region.last_step = static_cast<int>(list_->steps.size());
  if (region.first_step < 0) region.first_step = region.last_step;
  region.written |= writes;
  return place;
}

void LaunchRecorder::allocated(const void* address, size_t bytes) {
  add_region(address, {.bytes = bytes});
}

void LaunchRecorder::copied(void* to, const void* from, size_t bytes, dh_direction direction,
                            Stream stream) {
  repeatable_ &= stream == stream_ && (direction == DH_ON_DEVICE ||
                                       (direction == DH_TO_DEVICE && bytes <= kLargestConstant));
  if (!repeatable_) return;
  LaunchList::Step step{.description = "a copy", .places = {use(to, true)}, .bytes = bytes};
  if (direction == DH_ON_DEVICE) {
    step.places.push_back(use(from, false));
  } else {
    step.constant.assign(static_cast<const char*>(from), bytes);
  }
  list_->steps.push_back(std::move(step));
}

void LaunchRecorder::routed(Operator& op, Route route) {
  repeatable_ &= route != Route::kFallback;
  list_->routes.emplace_back(&op, route);
}

bool LaunchRecorder::launch(const Call& call, Plan& plan, c10::ArrayRef<void*> addresses,
                            Tensors& made, c10::IValue& number) {
  repeatable_ &= host_state() == host_state_;
  {
    // What a kernel does, it will do again.
    thread_state.recorder = nullptr;
    const auto restore = c10::make_scope_exit([&] { thread_state.recorder = this; });
    const bool ran = plan.kernel->run(call.op, &call, addresses.data(), made, number);
    host_state_ = host_state();
    if (!ran) return false;
  }
  const bool makes_outputs = plan.kernel->kernel.takes(DH_MAKES_OUTPUTS);
  LaunchList::Step step{plan.weak_from_this().lock(), &call.op};
  repeatable_ &= step.plan && Stream::current(call.card) == stream_ && !call.generator() &&
                 number.isNone() && !(makes_outputs && call.op.waits);
  if (!repeatable_) return true;
  step.description = call.describe();
  for (size_t i = 0; i < addresses.size(); ++i) {
    const int source = plan.slots[i].source;
    step.places.push_back(
        use(addresses[i], source >= 0 && call.op.writes(call.tensors[source].argument)));
  }
  for (size_t i = 0; makes_outputs && i < made.size(); ++i) {
    const void* address = storage_address(made[i]);
    if (address) add_region(address, {.bytes = made[i].storage().nbytes(), .made_by_kernel = true});
    step.made.emplace_back(use(address, true).region, spec_of(made[i]));
  }
  list_->steps.push_back(std::move(step));
  return true;
}

LaunchList::Output LaunchRecorder::describe_output(const at::Tensor& tensor) {
  using Kind = LaunchList::Output::Kind;
  for (const Input& input : inputs_) {
    if (input.tensor._unsafe_get_target() == tensor.unsafeGetTensorImpl())
      return {Kind::kInput, input.position};
  }
  repeatable_ &= is_ordinary(tensor) && tensor.device() == device_of(stream_.card) &&
                 !tensor.is_conj() && !tensor.is_neg();
  if (!repeatable_) return {};
  const c10::Storage& storage = tensor.storage();
  LaunchList::Output output{Kind::kNew,      -1, {}, spec_of(tensor), tensor.storage_offset(),
                            storage.nbytes()};
  for (const Input& input : inputs_) {
    if (input.storage._unsafe_get_target() != storage.unsafeGetStorageImpl()) continue;
    repeatable_ &= input.dtype == tensor.scalar_type() && !input.has_bits;
    const bool is_view = tensor.is_view() && tensor.requires_grad() == input.requires_grad;
    output.kind = is_view ? Kind::kViewOfInput : Kind::kDetachedInput;
    output.index = input.position;
    return output;
  }
  const auto [index, offset] = find(storage.data());
  if (index < 0) return output;
  LaunchList::Region& region = list_->regions[index];
  // With gradients on, results that share memory would have to be views of one another.
  repeatable_ &= region.input < 0 && offset == 0 && !is_lazy(storage.data_ptr()) &&
                 !packing_of(storage.data_ptr()) &&
                 !(region.returned && c10::GradMode::is_enabled());
  region.returned = true;
  output.index = index;
  return output;
}

std::shared_ptr<const LaunchList> LaunchRecorder::finish(const Stack& outputs) {
  using Kind = LaunchList::Output::Kind;
  thread_state.recorder = nullptr;
  repeatable_ &= host_state() == host_state_;
  for (const Input& input : inputs_) {
    if (auto tensor = input.tensor.lock())
      repeatable_ &= state_words(at::Tensor(std::move(tensor))) == input.words;
    if (input.version.enabled() && input.version.current_version() != input.first_version) {
      repeatable_ &= !input.on_host.defined();
      list_->changed_inputs.push_back(input.position);
    }
  }
  ska::flat_hash_map<const void*, int> firsts;
  for (int i = 0; repeatable_ && i < std::ssize(outputs); ++i) {
    if (!outputs[i].isTensor()) {
      list_->outputs.push_back({.kind = Kind::kConstant, .constant = outputs[i]});
      continue;
    }
    const int first = firsts.emplace(outputs[i].unsafeToTensorImpl(), i).first->second;
    list_->outputs.push_back(first < i ? LaunchList::Output{Kind::kEarlierOutput, first}
                                       : describe_output(outputs[i].toTensor()));
  }
  if (!repeatable_) return nullptr;
  list_->plan_memory();
  return list_;
}

bool is_ordinary(const at::Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_quantized() && tensor.has_storage() &&
         !tensor._is_zerotensor() && !tensor._fw_grad(0).defined();
}

}  // namespace devicehub
