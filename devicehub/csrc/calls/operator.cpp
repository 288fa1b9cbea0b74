#include "calls/operator.h"

namespace devicehub {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;

enum Trait {
  kAlsoPointwise = 1,  // torch's own tag misses these, more of them in older releases
  kNotPointwise = 2,   // and covers these, which are not elementwise
  kAccumulatesInDestination = 4,
  kGathers = 8,                   // the CPU refuses it a destination that is one of its inputs
  kScatters = 16,                 // likewise, but for the first input
  kWritesRunningStatistics = 32,  // though its schema does not say so
  kNoGenerator = 64,              // so on the CPU it would ignore the device's seed
};

struct Row {
  std::string_view names;
  int traits = 0;
  Family family = Family::kOther;
};

// All that the core knows of operators by name. A name stands for its overloads and their variants.
constexpr Row kTraits[] = {
    {"_prelu_kernel celu complex conj_physical elu elu_backward floor_divide gelu hardshrink "
     "hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh "
     "hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward polar rsub silu_backward "
     "softplus softplus_backward softshrink softshrink_backward threshold",
     kAlsoPointwise},
    {"clone equal", kNotPointwise},
    {"cumprod cumsum mean nansum prod sum", kAccumulatesInDestination},
    {"gather index index_select masked_select take", kGathers},
    {"_index_put_impl_ index_add index_copy index_fill_ index_reduce put_ scatter scatter_add "
     "scatter_reduce",
     kScatters},
    {"batch_norm_update_stats native_batch_norm", kWritesRunningStatistics},
    {"native_dropout", kNoGenerator},
    {"cat", kGathers, Family::kCat},
    {"copy_", 0, Family::kCopy},
    {"devicehub::repack", 0, Family::kRepack},
    {"convolution", 0, Family::kConvolution},
    {"arange range linspace logspace", 0, Family::kRange},
    {"mul div", 0, Family::kScale},
};

std::string_view bare_name(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  return name.starts_with("aten::") ? name.substr(6) : name;
}

Row row_of(const Operator& op) {
  const std::string_view own = bare_name(op.schema());
  for (const Row& row : kTraits) {
    if (is_listed(own, row.names) ||
        (op.functional && is_listed(bare_name(op.functional->schema()), row.names)))
      return row;
  }
  return {own, 0, own.starts_with("_foreach_") ? Family::kForeach : Family::kOther};
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

size_t count_inputs(const c10::FunctionSchema& schema) {
  return std::count_if(schema.arguments().begin(), schema.arguments().end(),
                       [](const c10::Argument& argument) { return !argument.is_out(); });
}

size_t count_written(const c10::FunctionSchema& schema) {
  return std::count_if(schema.arguments().begin(), schema.arguments().end(), is_written);
}

// Whether `variant` computes what `functional` does, into its first or its `out=` arguments.
bool is_variant(const c10::FunctionSchema& variant, const c10::FunctionSchema& functional) {
  const size_t inputs = count_inputs(variant);
  const size_t outs = variant.arguments().size() - inputs;
  if (functional.is_mutable() || inputs != functional.arguments().size() ||
      count_written(variant) != functional.returns().size() ||
      (outs ? outs != count_written(variant) : !is_written(variant.arguments()[0]))) {
    return false;
  }
  for (const c10::Argument& result : functional.returns()) {
    if (result.alias_info()) return false;  // `t_` is no variant of the view `t`
  }
  for (size_t i = 0; i < inputs; ++i) {
    if (*variant.arguments()[i].type() != *functional.arguments()[i].type()) return false;
  }
  return true;
}

// "add_" gives "add", "__ilshift__" gives "__lshift__", and other names stay.
std::string functional_name(const std::string& name) {
  if (name.starts_with("aten::__i")) return "aten::__" + name.substr(9);
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

// All overloads of an operator and of its in-place twin.
const std::vector<c10::OperatorName>& overloads_of(const std::string& name) {
  static const auto& families = *[] {
    auto* all = new std::unordered_map<std::string, std::vector<c10::OperatorName>>;
    for (auto& op : c10::Dispatcher::singleton().getAllOpNames()) {
      (*all)[functional_name(op.name)].push_back(std::move(op));
    }
    return all;
  }();
  static const std::vector<c10::OperatorName> none;
  const auto found = families.find(functional_name(name));
  return found == families.end() ? none : found->second;
}

std::optional<OperatorHandle> functional_of(const OperatorHandle& variant) {
  for (const auto& name : overloads_of(variant.schema().name())) {
    const auto other = c10::Dispatcher::singleton().findSchema(name);
    if (other && is_variant(variant.schema(), other->schema())) return other;
  }
  return std::nullopt;
}

std::recursive_mutex& mutex = *new std::recursive_mutex;
auto& operators = *new std::vector<Operator*>;

}  // namespace

const std::vector<std::string> kCpuOnlyComposites = {"aten::convolution", "aten::_convolution",
                                                     "aten::convolution_backward",
                                                     "aten::conj_physical_", "aten::mode.values"};

Operator::Operator(OperatorHandle handle, bool sparse)
    : handle(handle), name(c10::toString(handle.operator_name())), sparse(sparse) {}

void Operator::resolve() {
  std::lock_guard lock(mutex);
  if (resolved_) return;
  const auto& arguments = schema().arguments();
  argument_count = arguments.size();
  input_count = count_inputs(schema());
  if (!schema().is_mutable()) {
    functional = this;
  } else if (const auto sibling = functional_of(handle)) {
    functional = &operator_for(*sibling, sparse).resolved();
  }
  const Row row = row_of(*this);

  for (size_t i = 0; i < argument_count; ++i) {
    if (is_written(arguments[i]) ||
        (row.traits & kWritesRunningStatistics && arguments[i].name().starts_with("running_"))) {
      written.push_back(i);
    }
    const c10::TypePtr& type = arguments[i].type();
    const c10::TypePtr& item = type->containedTypes().empty() ? type : type->containedTypes()[0];
    if (item->kind() == c10::TypeKind::NumberType) number_arguments |= uint64_t{1} << (i % 64);
    if (arguments[i].name() == "condition" || arguments[i].name() == "mask")
      selectors |= uint64_t{1} << (i % 64);
  }
  for (const c10::Argument& result : schema().returns()) {
    const auto same =
        std::find_if(arguments.begin(), arguments.end(), [&](const c10::Argument& argument) {
          return is_written(result) && is_written(argument) &&
                 *argument.alias_info() == *result.alias_info();
        });
    returned.push_back(same == arguments.end() ? -1 : static_cast<int>(same - arguments.begin()));
  }
  returns_one_tensor =
      returned.size() == 1 &&
      (returned[0] >= 0 || schema().returns()[0].type()->kind() == c10::TypeKind::TensorType);
  if (std::find(returned.begin(), returned.end(), -1) == returned.end()) {
    std::copy_if(written.begin(), written.end(), std::back_inserter(destinations),
                 [&](size_t i) { return !is_out() || i >= input_count; });
  }

  if (!kernels.empty()) {
    served_by = this;
  } else if (functional && !functional->kernels.empty()) {
    served_by = functional;
  }

  rule = find_rule(name);
  family = row.family;
  waits =
      handle.hasTag(at::Tag::data_dependent_output) || handle.hasTag(at::Tag::dynamic_output_shape);
  if (functional && functional != this) {
    pointwise = functional->pointwise;
    decomposed_by_plugin |= functional->decomposed_by_plugin;
    cuda_dtypes |= functional->cuda_dtypes;
    if (row.traits & kAccumulatesInDestination)
      dtype_from_destination = schema().argumentIndexWithName("dtype").value_or(-1);
  } else {
    pointwise = (handle.hasTag(at::Tag::pointwise) || row.traits & kAlsoPointwise) &&
                !(row.traits & kNotPointwise);
  }
  if (row.traits & kGathers) kept_apart = ~uint64_t{0};
  if (row.traits & kScatters) kept_apart = ~uint64_t{1};
  const bool has_cpu = handle.hasKernelForDispatchKey(DispatchKey::CPU);
  const bool non_functional =
      handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
  structured = non_functional && has_cpu;
  composite =
      !structured &&
      (non_functional || handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
       handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd));
  runs_on_cpu = sparse || ((has_cpu || composite) && !(row.traits & kNoGenerator));
  composite &= std::find(kCpuOnlyComposites.begin(), kCpuOnlyComposites.end(), name) ==
               kCpuOnlyComposites.end();
  composite &= family != Family::kCopy;  // which the core serves itself
  resolved_.store(true, std::memory_order_release);
}

bool is_listed(std::string_view name, std::string_view names) {
  return (" " + std::string(names) + " ").find(" " + std::string(name) + " ") != std::string::npos;
}

std::optional<OperatorHandle> find_handle(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
}

Operator& operator_for(const OperatorHandle& handle, bool sparse) {
  struct Entry {
    Operator* op = nullptr;
    std::optional<c10::FunctionSchema> schema;
  };
  static auto* entries = new std::unordered_map<c10::OperatorName, Entry>[2];
  std::lock_guard lock(mutex);
  Entry& entry = entries[sparse][handle.operator_name()];
  // A program can delete an operator of its own and define another by the same name.
  if (!entry.op || entry.op->handle != handle ||
      (entry.schema && *entry.schema != handle.schema())) {
    entry.op = operators.emplace_back(new Operator(handle, sparse));
    if (!entry.op->name.starts_with("aten::")) entry.schema = handle.schema();
  }
  return *entry.op;
}

Operator& operator_named(const std::string& name) {
  return operator_for(find_handle(name).value());
}

std::vector<Operator*> known_operators() {
  std::lock_guard lock(mutex);
  return operators;
}

std::vector<OperatorHandle> variants_of(const OperatorHandle& functional) {
  std::vector<OperatorHandle> variants;
  for (const auto& name : overloads_of(functional.schema().name())) {
    const auto other = c10::Dispatcher::singleton().findSchema(name);
    if (other && other->schema().is_mutable() && is_variant(other->schema(), functional.schema())) {
      variants.push_back(*other);
    }
  }
  return variants;
}

void call_composite(const Operator& op, Stack& stack) {
  for (auto key :
       {c10::DispatchKey::CompositeExplicitAutogradNonFunctional,
        c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::CompositeImplicitAutograd}) {
    if (op.handle.hasKernelForDispatchKey(key))
      return op.handle.callBoxedForDispatchKey(key, stack);
  }
}

}  // namespace devicehub
