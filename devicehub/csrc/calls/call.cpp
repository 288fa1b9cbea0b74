#include "calls/call.h"

#include <ATen/core/Formatting.h>
#include <ATen/native/Resize.h>
#include <c10/util/flat_hash_map.h>

#include <set>

#include "runtime/streams.h"
#include "storage/copy.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

const std::set<std::string_view> kHostArguments = {"input_lengths", "target_lengths", "scalars",
                                                   "p", "cpu_nested_shape_example"};

bool may_stay_on_host(const Call& call, const Call::Item& item) {
  const c10::Argument& argument = call.op.schema().arguments()[item.argument];
  return item.tensor->is_cpu() && !call.op.writes(item.argument) &&
         (item.tensor->dim() == 0 || kHostArguments.contains(argument.name()) ||
          *argument.type() == *c10::ListType::ofOptionalTensors());
}

void resize_destination(const at::Tensor& destination, const Spec& result) {
  if (at::native::resize_output_check(destination, result.sizes))
    restride(destination, result.sizes, result.strides);
}

std::string describe_operand(const at::Tensor& tensor) {
  if (tensor.is_nested()) return "a nested tensor";
  // torch passes the 2 of `x * 2` as a tensor, which the program never made.
  if (tensor.is_cpu() && tensor.unsafeGetTensorImpl()->is_wrapped_number())
    return c10::str(tensor.item());
  return describe(tensor);
}

void number_storages(Call& call) {
  const auto storage_at = [&](size_t position) {
    return call.tensors[position]
        .tensor->unsafeGetTensorImpl()
        ->unsafe_storage()
        .unsafeGetStorageImpl();
  };
  constexpr size_t kMostToScan = 16;
  const size_t count = call.tensors.size();
  call.storages.resize_for_overwrite(count);
  if (count <= kMostToScan) {
    for (size_t i = 0; i < count; ++i) {
      int first = 0;
      while (storage_at(first) != storage_at(i)) ++first;
      call.storages[i] = first;
    }
    return;
  }
  ska::flat_hash_map<const void*, int> firsts(2 * count);
  for (size_t i = 0; i < count; ++i)
    call.storages[i] = firsts.emplace(storage_at(i), i).first->second;
}

}  // namespace

Call::Call(Operator& op, Stack& stack, BorrowedStack* borrowed, bool only_shapes)
    : op(op), stack(stack), borrowed(borrowed) {
  const auto values = arguments();
  for (size_t i = 0; i < values.size(); ++i) {
    for_each_tensor(values[i], [&](const at::Tensor& tensor) {
      tensors.push_back({&tensor, i});
      if (card < 0 && tensor.is_privateuseone()) card = tensor.get_device();
    });
  }
  card = resolve_card(card < 0 ? card_of(values) : card);
  if (!only_shapes) number_storages(*this);
}

c10::SmallVector<int, 4> Call::destinations() const {
  c10::SmallVector<int, 4> positions;
  for (size_t argument : op.destinations) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].argument == argument) positions.push_back(static_cast<int>(i));
    }
  }
  return positions;
}

void Call::check_devices() const {
  for (const Item& item : tensors) {
    TORCH_CHECK(item.tensor->device() == device_of(card) || may_stay_on_host(*this, item),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device_of(card), " and ", item.tensor->device(), "! Move the argument '",
                op.schema().arguments()[item.argument].name(), "' of ", op.name, " with .to(\"",
                device_of(card), "\").");
  }
}

std::optional<at::Generator> Call::generator() const {
  for (const c10::IValue& value : arguments()) {
    if (value.isGenerator()) return value.toGenerator();
  }
  return std::nullopt;
}

std::string Call::describe() const {
  constexpr size_t kMostShown = 8;
  std::string text = op.name + "(";
  for (size_t i = 0; i < std::min(tensors.size(), kMostShown); ++i) {
    text += (i ? ", " : "") + describe_operand(*tensors[i].tensor);
  }
  return text + (tensors.size() > kMostShown ? ", ...)" : ")");
}

void Call::finish(Tensors& results, c10::ArrayRef<c10::IValue> numbers) {
  if (borrowed) borrowed->give_back();
  if (op.returns_one_tensor) [[likely]] {
    TORCH_CHECK(op.returned[0] >= 0 || results.size() == 1, op.name, " gave ", results.size(),
                " results, not 1.");
    c10::IValue result = op.returned[0] >= 0 ? std::move(argument(op.returned[0]))
                                             : c10::IValue(std::move(results[0]));
    torch::jit::drop(stack, op.argument_count);
    stack.push_back(std::move(result));
    return;
  }
  const auto& declared = op.schema().returns();
  c10::SmallVector<c10::IValue, 4> returns;
  size_t next = 0;
  for (size_t i = 0; i < declared.size(); ++i) {
    const c10::TypePtr& type = declared[i].type();
    if (op.returned[i] >= 0) {
      returns.push_back(argument(op.returned[i]));
    } else if (type->kind() == c10::TypeKind::ListType && *type == *c10::ListType::ofTensors()) {
      c10::List<at::Tensor> list;
      while (next + (declared.size() - 1 - i) < results.size())
        list.push_back(std::move(results[next++]));
      returns.emplace_back(std::move(list));
    } else if (type->kind() == c10::TypeKind::TensorType ||
               type->isSubtypeOf(*c10::OptionalType::ofTensor())) {
      TORCH_CHECK(next < results.size(), op.name, " gave too few results: ", results.size(), ".");
      returns.emplace_back(std::move(results[next++]));
    } else {
      returns.push_back(numbers.empty() ? c10::IValue() : numbers[std::min(i, numbers.size() - 1)]);
    }
  }
  torch::jit::drop(stack, op.argument_count);
  std::move(returns.begin(), returns.end(), std::back_inserter(stack));
}

void Call::deliver(Tensors& results, c10::ArrayRef<c10::IValue> numbers) {
  const auto positions = destinations();
  TORCH_CHECK(positions.empty() || positions.size() == results.size(), op.name, " has ",
              results.size(), " results for ", positions.size(), " destinations.");
  for (size_t i = 0; i < positions.size(); ++i) {
    const at::Tensor& destination = *tensors[positions[i]].tensor;
    const at::Tensor& result = results[i];
    if (!result.defined()) continue;
    TORCH_CHECK(c10::canCast(result.scalar_type(), destination.scalar_type()), "result type ",
                result.scalar_type(), " can't be cast to the desired output type ",
                destination.scalar_type());
    if (op.is_out()) resize_destination(destination, dense_like(result, result.scalar_type()));
    TORCH_CHECK(destination.sizes() == result.sizes(), "output with shape ", destination.sizes(),
                " doesn't match the broadcast shape ", result.sizes());
    copy(destination, result);
  }
  finish(results, numbers);
}

void Call::resize_destinations(const Specs& results) const {
  const auto positions = destinations();
  for (size_t i = 0; i < positions.size(); ++i) {
    if (results[i].defined()) resize_destination(*tensors[positions[i]].tensor, results[i]);
  }
}

int card_of(c10::ArrayRef<c10::IValue> arguments) {
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    if (tensor.defined() && tensor.is_privateuseone()) return tensor.get_device();
  }
  for (const c10::IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_privateuseone()) return value.toDevice().index();
  }
  return -1;
}

Tensors tensors_in(c10::ArrayRef<c10::IValue> returns) {
  Tensors tensors;
  for (const c10::IValue& value : returns) {
    if (value.isTensor()) {
      tensors.push_back(value.toTensor());
    } else if (value.isNone()) {
      tensors.emplace_back();
    } else if (value.isList()) {
      tensors.append(tensors_in(value.toListRef()));
    }
  }
  return tensors;
}

}  // namespace devicehub
