#include "dispatch/offer.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/TypeProperties.h>

#include "dispatch/elementwise.h"
#include "dispatch/signature.h"
#include "tensors/formats.h"
#include "tensors/storage.h"

namespace devicehub {
namespace {

// What most accelerators' kernels stop at.
constexpr size_t kCommonRankLimit = 8;

bool is_selector(const c10::Argument& argument) {
  return argument.name() == "condition" || argument.name() == "mask";
}

bool is_operand(const c10::Argument& argument) {
  const std::string& name = argument.name();
  return name == "self" || name == "other" || name == "exponent" || name == "min" || name == "max";
}

// The dtype that torch brings a pointwise operator's inputs to.
at::ScalarType compute_dtype(const Call& call, at::ScalarType result) {
  const auto has_result_dtype = [&](const Call::Item& item) {
    return item.tensor->scalar_type() == result;
  };
  if (result != at::kBool &&
      std::all_of(call.tensors.begin(), call.tensors.end(), has_result_dtype))
    return result;
  at::native::ResultTypeState state;
  const auto& declared = call.op.schema().arguments();
  for (size_t i = 0; i < call.op.input_count; ++i) {
    const c10::IValue& value = call.arguments()[i];
    if (value.isTensor() && value.toTensor().defined() && !is_selector(declared[i])) {
      state = at::native::update_result_type_state(value.toTensor(), state);
    } else if (value.isScalar() && is_operand(declared[i])) {
      state = at::native::update_result_type_state(value.toScalar(), state);
    }
  }
  const at::ScalarType common = at::native::result_type(state);
  const bool widens = c10::isIntegralType(common, true) && result != at::kBool;
  return widens ? result : common;
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && same_layout(a.sizes(), a.strides(), b.strides());
}

bool ranges_meet(const at::Tensor& a, const at::Tensor& b) {
  const size_t a_begin = a.storage_offset() * a.itemsize();
  const size_t b_begin = b.storage_offset() * b.itemsize();
  return a_begin < b_begin + span_bytes(b) && b_begin < a_begin + span_bytes(a);
}

class Offer {
 public:
  Offer(const Call& call, uint32_t flags, Plan& plan)
      : call_(call),
        served_by_(*call.op.served_by),
        flags_(flags),
        plan_(plan),
        kernel_(*plan.kernel),
        is_copy_(served_by_.name == "aten::copy_"),
        storages_(number_storages(call)),
        slot_of_(call.tensors.size(), -1) {}

  Outcome make() {
    const bool fills_destinations =
        !call_.op.is_out() && &served_by_ == &call_.op && !call_.op.destinations.empty();
    if (!plan_.results && !fills_destinations && !takes(DH_MAKES_OUTPUTS)) {
      kernel_.refusal = "the core cannot work out the shapes of its results";
      return outcome_;
    }
    choose_common_form();
    for (size_t i = 0; i < call_.tensors.size(); ++i) {
      if (call_.tensors[i].argument < call_.op.input_count) add_input(i);
    }
    if (!takes(DH_MAKES_OUTPUTS)) add_outputs(fills_destinations);
    if (is_copy_ && std::any_of(plan_.slots.begin(), plan_.slots.end(),
                                [](const Slot& slot) { return slot.temporary.defined(); })) {
      kernel_.refusal = "it does not take strides";  // and filling a temporary is itself a copy
      return outcome_;
    }
    if (collapses_) collapse_views();
    const auto arguments = argument_values();
    outcome_.accepted =
        kernel_.prepare(call_, arguments, output_values(), static_cast<int>(views_.size()));
    return outcome_;
  }

 private:
  // A slot as the kernel sees it.
  struct View {
    Spec spec;
    int64_t offset;
    int storage;
    const dh_packing* packing;
  };

  bool takes(uint32_t flag) const { return flags_ & flag; }
  const at::Tensor& tensor(size_t position) const { return *call_.tensors[position].tensor; }

  void choose_common_form() {
    if (is_copy_) {
      shape_ = tensor(0).sizes();
    } else if (plan_.results && call_.op.pointwise) {
      shape_ = plan_.results->front().sizes;
      dtype_ = compute_dtype(call_, plan_.results->front().dtype);
      widens_ = scales_half_by_wider_tensor();
      if (widens_) dtype_ = at::kFloat;
    } else if (plan_.results && served_by_.name == "aten::cat") {
      dtype_ = plan_.results->front().dtype;
    }
    collapses_ = shape_ && shape_->size() > kCommonRankLimit;
    if (collapses_) flags_ &= ~(DH_TAKES_BROADCAST | DH_TAKES_FORMATS);
  }

  // As in a gradient times a loss scale of 65536, which the CPU does not round to half first.
  bool scales_half_by_wider_tensor() const {
    if (!c10::isReducedFloatingType(*dtype_) || call_.tensors.size() < 2 ||
        call_.tensors[1].argument != 1)
      return false;
    const bool is_passed_as_number = tensor(1).is_cpu() && takes(DH_TAKES_HOST_SCALARS);
    return tensor(1).numel() == 1 && tensor(1).scalar_type() != *dtype_ && !is_passed_as_number &&
           (served_by_.name == "aten::mul.Tensor" ||
            served_by_.name.starts_with("aten::div.Tensor"));
  }

  // Whether the kernel would overwrite this input while still reading it.
  bool is_overwritten(size_t position) const {
    if (call_.op.written.empty()) return false;
    const at::Tensor& input = tensor(position);
    const bool may_share =
        shape_ || (takes(DH_TAKES_IN_PLACE) && call_.tensors[position].argument == 0);
    for (size_t i = 0; i < call_.tensors.size(); ++i) {
      if (storages_[i] != storages_[position] || !call_.op.writes(call_.tensors[i].argument))
        continue;
      if (!(may_share && same_view(input, tensor(i))) && ranges_meet(input, tensor(i))) return true;
    }
    return false;
  }

  bool usable_as_is(const at::Tensor& given, const Spec& seen) const {
    return given.is_privateuseone() && given.scalar_type() == seen.dtype && !given.is_conj() &&
           !given.is_neg() && !given._is_zerotensor() &&
           (takes(DH_TAKES_STRIDES) || seen.contiguous());
  }

  int add_slot(Slot&& slot, View&& view) {
    if (slot.temporary.defined() || slot.source < 0)
      view.storage = static_cast<int>(call_.tensors.size() + views_.size());
    plan_.slots.push_back(std::move(slot));
    views_.push_back(std::move(view));
    return static_cast<int>(views_.size()) - 1;
  }

  void add_input(size_t position) {
    const at::Tensor& given = tensor(position);
    const size_t argument = call_.tensors[position].argument;
    if (given.is_cpu() && given.dim() == 0 && takes(DH_TAKES_HOST_SCALARS) &&
        call_.arguments()[argument].isTensor()) {
      outcome_.used_host_scalars = true;
      return;
    }
    // Otherwise the call's own variant writes it, and to the kernel it is an input like any other.
    const bool mutated = served_by_.writes(argument);
    const bool expands = shape_ && !takes(DH_TAKES_BROADCAST);
    Spec seen = spec_of(given);
    if (dtype_ && !is_selector(call_.op.schema().arguments()[argument])) seen.dtype = *dtype_;
    if (expands) seen = expanded(seen, *shape_);

    const dh_packing* packing = given.is_privateuseone() ? packed_layout(given.storage()) : nullptr;
    const int source = static_cast<int>(position);
    if (usable_as_is(given, seen) &&
        (!packing || (takes(DH_TAKES_FORMATS) && !mutated && !call_.op.writes(argument))) &&
        (mutated || !is_overwritten(position))) {
      outcome_.used_formats |= packing != nullptr;
      slot_of_[position] = add_slot(
          {source}, {std::move(seen), given.storage_offset(), storages_[position], packing});
      return;
    }
    const Spec temporary = contiguous_spec(
        takes(DH_TAKES_STRIDES) ? given.sizes() : c10::IntArrayRef(seen.sizes), seen.dtype);
    slot_of_[position] =
        add_slot({source, temporary, true, mutated}, {expanded(temporary, seen.sizes)});
  }

  void add_outputs(bool fills_destinations) {
    const auto destinations = call_.destinations();
    if (fills_destinations) {
      for (int position : destinations) output_slots_.push_back(slot_of_[position]);
      return;
    }
    for (size_t i = 0; i < plan_.results->size(); ++i) {
      const Spec& result = (*plan_.results)[i];
      const int source = destinations.empty() ? ~static_cast<int>(i) : destinations[i];
      Spec seen = result;
      if (widens_) seen.dtype = *dtype_;
      if (source >= 0) seen.strides = c10::DimVector(tensor(source).strides());
      if (!result.defined()) {
        output_slots_.push_back(-1);
      } else if (source < 0 && !widens_ && (takes(DH_TAKES_STRIDES) || seen.contiguous())) {
        output_slots_.push_back(add_slot({source}, {std::move(seen)}));
      } else if (source >= 0 && usable_as_is(tensor(source), seen) &&
                 !packed_layout(tensor(source).storage())) {
        output_slots_.push_back(
            add_slot({source}, {seen, tensor(source).storage_offset(), storages_[source]}));
      } else {
        const Spec temporary = contiguous_spec(result.sizes, seen.dtype);
        output_slots_.push_back(add_slot({source, temporary, false, true}, {temporary}));
      }
    }
  }

  void collapse_views() {
    std::vector<Spec*> specs;
    for (View& view : views_) specs.push_back(&view.spec);
    collapse_dimensions(specs);
  }

  dh_value slot_value(int slot) {
    if (slot < 0) return {};
    const View& view = views_[slot];
    return kernel_.tensor_value(view.spec, view.offset, slot, view.storage, view.packing);
  }

  dh_value input_value(const c10::IValue& value, size_t& position) {
    if (!value.isTensor() || !value.toTensor().defined()) return {};
    const int slot = slot_of_[position++];
    if (slot >= 0) return slot_value(slot);
    // torch's arithmetic keeps a number's full precision; comparisons and integers round it first.
    const bool rounds =
        dtype_ && (plan_.results->front().dtype == at::kBool || c10::isIntegralType(*dtype_, true));
    return KernelCall::number_value(
        (rounds ? value.toTensor().to(*dtype_) : value.toTensor()).item());
  }

  c10::ArrayRef<dh_value> argument_values() {
    const auto inputs = call_.inputs();
    dh_value* values = kernel_.new_values(inputs.size());
    size_t position = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].isTensor()) {
        values[i] = input_value(inputs[i], position);
      } else if (inputs[i].isTensorList() || inputs[i].isOptionalTensorList()) {
        const auto given = inputs[i].toListRef();
        dh_value* items = kernel_.new_values(given.size());
        for (size_t j = 0; j < given.size(); ++j) items[j] = input_value(given[j], position);
        values[i] = KernelCall::list_value(items, given.size());
      } else {
        values[i] = kernel_.plain_value(inputs[i], call_.op.schema().arguments()[i]);
      }
    }
    return {values, inputs.size()};
  }

  c10::ArrayRef<dh_value> output_values() {
    if (takes(DH_MAKES_OUTPUTS)) return {};
    dh_value* flat = kernel_.new_values(output_slots_.size());
    for (size_t i = 0; i < output_slots_.size(); ++i) flat[i] = slot_value(output_slots_[i]);

    const auto& returns = served_by_.schema().returns();
    const size_t count =
        served_by_.destinations.empty() ? returns.size() : served_by_.destinations.size();
    dh_value* values = kernel_.new_values(count);
    for (size_t i = 0; i < count; ++i) {
      std::optional<size_t> length;
      if (!served_by_.destinations.empty()) {
        const c10::IValue& destination = call_.arguments()[served_by_.destinations[i]];
        if (destination.isList()) length = destination.toListRef().size();
        if (destination.isNone() || (destination.isTensor() && !destination.toTensor().defined()))
          continue;
      } else if (returns[i].type()->kind() == c10::TypeKind::ListType) {
        length = output_slots_.size() - (count - 1);
      }
      values[i] = length ? KernelCall::list_value(flat, *length) : *flat;
      flat += length.value_or(1);
    }
    return {values, count};
  }

  const Call& call_;
  const Operator& served_by_;
  uint32_t flags_;
  Plan& plan_;
  KernelCall& kernel_;
  const bool is_copy_;
  const StorageNumbers storages_;

  std::optional<c10::IntArrayRef> shape_;  // that all inputs broadcast to
  std::optional<at::ScalarType> dtype_;    // that they are brought to
  bool widens_ = false;  // the result too is computed in that dtype, and then cast
  bool collapses_ = false;
  c10::SmallVector<int, 8> slot_of_;  // by position in the call; -1 for a host scalar
  c10::SmallVector<int, 4> output_slots_;
  c10::SmallVector<View, 4> views_;
  Outcome outcome_;
};

}  // namespace

Outcome offer(const Call& call, uint32_t flags, Plan& plan) {
  return Offer(call, flags, plan).make();
}

}  // namespace devicehub
