#include "plans/adapt.h"

#include <ATen/native/TypeProperties.h>
#include <c10/util/accumulate.h>

#include "plans/elementwise.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

// What most accelerators' kernels stop at.
constexpr size_t kCommonRankLimit = 8;

bool is_selector(const Operator& op, size_t argument) {
  return op.selectors >> (argument % 64) & 1;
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
    if (value.isTensor() && value.toTensor().defined() && !is_selector(call.op, i)) {
      state = at::native::update_result_type_state(value.toTensor(), state);
    } else if (is_number(value) && is_operand(declared[i])) {
      state = at::native::update_result_type_state(value.toScalar(), state);
    }
  }
  const at::ScalarType common = at::native::result_type(state);
  const bool widens = c10::isIntegralType(common, true) && result != at::kBool;
  return widens ? result : common;
}

View view_of(const Spec& spec) { return {spec.dtype, spec.sizes, spec.strides}; }

class Adapter {
 public:
  Adapter(const Call& call, const Results& results, uint32_t flags, AdaptedCall& adapted)
      : call_(call),
        served_by_(*call.op.served_by),
        flags_(flags),
        results_(results),
        adapted_(adapted),
        kernel_(*adapted.kernel),
        storages_(call.storages) {
    if (call.op.written.empty()) return;
    is_written_.resize(storages_.size());
    for (size_t i = 0; i < storages_.size(); ++i)
      is_written_[storages_[i]] |= call.op.writes(call.tensors[i].argument);
  }

  KernelAnswer make() {
    const bool fills_destinations =
        !call_.op.is_out() && &served_by_ == &call_.op && !call_.op.destinations.empty();
    if (!results_ && !fills_destinations && !takes(DH_MAKES_OUTPUTS)) {
      kernel_.refusal = "the core cannot work out the shapes of its results";
      return answer_;
    }
    adapted_.narrows = false;
    choose_common_form();
    for (size_t i = 0; i < call_.tensors.size(); ++i) {
      if (call_.tensors[i].argument < call_.op.input_count) inputs_.push_back(add_input(i));
    }
    if (!takes(DH_MAKES_OUTPUTS)) add_outputs(fills_destinations);
    if (served_by_.family == Family::kCopy && !adapted_.temporaries.empty()) {
      kernel_.refusal = "it does not take strides";  // and filling a temporary is itself a copy
      return answer_;
    }
    if (missing_dtypes.any() && shows_missing_dtype()) return answer_;
    if (collapses_) collapse_views();
    const auto arguments = argument_values();
    answer_.accepted =
        kernel_.prepare(call_, arguments, output_values(), static_cast<int>(values_.size()));
    return answer_;
  }

 private:
  static constexpr int kNoSlot = -1;

  bool takes(uint32_t flag) const { return flags_ & flag; }
  const at::Tensor& tensor(size_t position) const { return *call_.tensors[position].tensor; }

  // Those that only move elements, or make their own outputs, cannot be given other dtypes.
  at::ScalarType shown(at::ScalarType dtype) {
    if (dtype != at::kLong || !is_missing(dtype) || takes(DH_MAKES_OUTPUTS) ||
        served_by_.family == Family::kCopy || served_by_.family == Family::kRepack)
      return dtype;
    adapted_.narrows = true;
    return at::kInt;
  }

  bool shows_missing_dtype() {
    for (const dh_value& value : values_) {
      const auto dtype = static_cast<at::ScalarType>(value.tensor->dtype);
      if (!is_missing(dtype)) continue;
      kernel_.refusal = c10::str("the device lacks ", c10::getDtypeNames(dtype).first);
      return true;
    }
    return false;
  }

  void choose_common_form() {
    if (served_by_.family == Family::kCopy) {
      shape_ = tensor(0).sizes();
    } else if (results_ && call_.op.pointwise) {
      shape_ = results_->front().sizes;
      dtype_ = compute_dtype(call_, results_->front().dtype);
      widens_ = scales_half_by_wider_tensor();
      if (widens_) dtype_ = at::kFloat;
    } else if (results_ && served_by_.family == Family::kCat) {
      dtype_ = results_->front().dtype;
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
           served_by_.family == Family::kScale;
  }

  // Whether the kernel would overwrite this input while still reading it.
  bool is_overwritten(size_t position) const {
    if (call_.op.written.empty() || !is_written_[storages_[position]]) return false;
    const at::Tensor& input = tensor(position);
    const bool may_share =
        shape_ || (takes(DH_TAKES_IN_PLACE) && call_.tensors[position].argument == 0);
    for (size_t i = storages_[position]; i < call_.tensors.size(); ++i) {
      if (storages_[i] != storages_[position] || !call_.op.writes(call_.tensors[i].argument))
        continue;
      if (!(may_share && same_view(input, tensor(i))) && spans_meet(input, tensor(i))) return true;
    }
    return false;
  }

  bool usable_as_is(const at::Tensor& given, at::ScalarType dtype) const {
    return given.is_privateuseone() && given.scalar_type() == dtype && !given.is_conj() &&
           !given.is_neg() && !given._is_zerotensor() &&
           (takes(DH_TAKES_STRIDES) || given.is_contiguous());
  }

  View view_as_is(size_t position) const {
    const at::Tensor& given = tensor(position);
    // As in the signature, which would else tell apart the same rows of tables of every length.
    const size_t storage_size =
        span_bytes(given) == given.nbytes() ? 0 : given.storage().nbytes() / given.itemsize();
    return {given.scalar_type(),
            given.sizes(),
            given.strides(),
            given.storage_offset(),
            storages_[position],
            packed_layout(given.storage()),
            static_cast<int64_t>(storage_size)};
  }

  int add_slot(Slot slot, View view) {
    const int number = static_cast<int>(values_.size());
    if (view.storage < 0) view.storage = static_cast<int>(call_.tensors.size()) + number;
    adapted_.slots.push_back(slot);
    values_.push_back(kernel_.tensor_value(view, number));
    return number;
  }

  int add_expanded(Slot slot, View view) {
    const c10::DimVector strides = expanded_strides(view.sizes, view.strides, *shape_);
    view.sizes = *shape_;
    view.strides = strides;
    return add_slot(slot, view);
  }

  const Spec& add_temporary(c10::IntArrayRef sizes, at::ScalarType dtype) {
    return adapted_.temporaries.emplace_back(contiguous_spec(sizes, dtype));
  }

  int add_input(size_t position) {
    const at::Tensor& given = tensor(position);
    const size_t argument = call_.tensors[position].argument;
    const int source = static_cast<int>(position);
    if (served_by_.family == Family::kRepack) return add_slot({source}, view_as_is(position));
    if (given.is_cpu() && given.dim() == 0 && takes(DH_TAKES_HOST_SCALARS) &&
        call_.arguments()[argument].isTensor()) {
      answer_.used_host_scalars = true;
      return kNoSlot;
    }
    // Otherwise the call's own variant writes it, and to the kernel it is an input like any other.
    const bool mutated = served_by_.writes(argument);
    const bool expands = shape_ && !takes(DH_TAKES_BROADCAST) && given.sizes() != *shape_;
    const bool needs_filling_out =
        expands && !takes(DH_TAKES_STRIDES) && given.numel() != c10::multiply_integers(*shape_);
    const at::ScalarType dtype =
        shown(dtype_ && !is_selector(call_.op, argument) ? *dtype_ : given.scalar_type());

    if (usable_as_is(given, dtype) && !needs_filling_out &&
        (mutated || !is_overwritten(position))) {
      const View view = view_as_is(position);
      if (!view.packing || (takes(DH_TAKES_FORMATS) && !mutated && !call_.op.writes(argument))) {
        answer_.used_formats |= view.packing != nullptr;
        return expands ? add_expanded({source}, view) : add_slot({source}, view);
      }
    }
    const Slot slot{source, true, true, mutated};
    const View view = view_of(add_temporary(needs_filling_out ? *shape_ : given.sizes(), dtype));
    return expands ? add_expanded(slot, view) : add_slot(slot, view);
  }

  int add_output(const Spec& result, int source) {
    if (!result.defined()) return kNoSlot;
    const at::ScalarType dtype = widens_ ? *dtype_ : shown(result.dtype);
    if (source < 0 && dtype == result.dtype && (takes(DH_TAKES_STRIDES) || result.contiguous()))
      return add_slot({source}, view_of(result));
    if (source >= 0 && usable_as_is(tensor(source), dtype)) {
      const View view = view_as_is(source);
      if (!view.packing || served_by_.family == Family::kRepack) return add_slot({source}, view);
    }
    return add_slot({source, true, false, true}, view_of(add_temporary(result.sizes, dtype)));
  }

  void add_outputs(bool fills_destinations) {
    const auto destinations = call_.destinations();
    if (fills_destinations) {
      for (int position : destinations) outputs_.push_back(inputs_[position]);
      return;
    }
    for (size_t i = 0; i < results_->size(); ++i) {
      outputs_.push_back(add_output((*results_)[i],
                                    destinations.empty() ? ~static_cast<int>(i) : destinations[i]));
    }
  }

  void collapse_views() {
    std::vector<Spec> specs;
    for (const dh_value& value : values_) {
      const dh_tensor& seen = *value.tensor;
      specs.push_back({static_cast<at::ScalarType>(seen.dtype),
                       {seen.sizes, seen.sizes + seen.rank},
                       {seen.strides, seen.strides + seen.rank}});
    }
    collapse_dimensions(specs);
    for (size_t slot = 0; slot < specs.size(); ++slot) {
      View view = view_of(specs[slot]);
      view.offset = values_[slot].tensor->offset;
      view.storage = values_[slot].tensor->storage;
      view.storage_size = values_[slot].tensor->storage_size;
      values_[slot] = kernel_.tensor_value(view, static_cast<int>(slot));
    }
  }

  dh_value input_value(const c10::IValue& value, size_t& position) {
    if (!value.isTensor() || !value.toTensor().defined()) return {};
    const int slot = inputs_[position++];
    if (slot != kNoSlot) return values_[slot];
    // torch's arithmetic keeps a number's full precision; comparisons and integers round it first.
    const bool rounds =
        dtype_ && (results_->front().dtype == at::kBool || c10::isIntegralType(*dtype_, true));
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
      } else if (is_tensor_list(inputs[i])) {
        const auto given = inputs[i].toListRef();
        dh_value* items = kernel_.new_values(given.size());
        for (size_t j = 0; j < given.size(); ++j) items[j] = input_value(given[j], position);
        values[i] = KernelCall::list_value(items, given.size());
      } else {
        const c10::Argument& declared = call_.op.schema().arguments()[i];
        values[i] = kernel_.plain_value(inputs[i], declared);
        if (adapted_.narrows && declared.name() == "dtype" && inputs[i].isInt())
          values[i].integer = static_cast<int64_t>(shown(inputs[i].toScalarType()));
      }
    }
    return {values, inputs.size()};
  }

  c10::ArrayRef<dh_value> output_values() {
    if (takes(DH_MAKES_OUTPUTS)) return {};
    dh_value* flat = kernel_.new_values(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (outputs_[i] != kNoSlot) flat[i] = values_[outputs_[i]];
    }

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
        length = outputs_.size() - (count - 1);
      }
      values[i] = length ? KernelCall::list_value(flat, *length) : *flat;
      flat += length.value_or(1);
    }
    return {values, count};
  }

  const Call& call_;
  const Operator& served_by_;
  uint32_t flags_;
  const Results& results_;
  AdaptedCall& adapted_;
  KernelCall& kernel_;
  const c10::ArrayRef<int> storages_;
  c10::SmallVector<bool, 8> is_written_;  // by storage

  std::optional<c10::IntArrayRef> shape_;  // that all inputs broadcast to
  std::optional<at::ScalarType> dtype_;    // that they are brought to
  bool widens_ = false;  // the result too is computed in that dtype, and then cast
  bool collapses_ = false;
  c10::SmallVector<dh_value, 8> values_;  // by slot
  c10::SmallVector<int, 8> inputs_;       // slots, by position in the call; none for a host scalar
  c10::SmallVector<int, 4> outputs_;
  KernelAnswer answer_;
};

}  // namespace

KernelAnswer adapt(const Call& call, const Results& results, uint32_t flags, AdaptedCall& adapted) {
  return Adapter(call, results, flags, adapted).make();
}

}  // namespace devicehub
