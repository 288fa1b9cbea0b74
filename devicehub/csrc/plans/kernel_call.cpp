#include "plans/kernel_call.h"

#include <ATen/Context.h>
#include <c10/util/accumulate.h>

#include "runtime/blocking_launches.h"
#include "runtime/generator.h"
#include "runtime/host_wait.h"
#include "runtime/timeline.h"
#include "storage/graph.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

// The services that a kernel can ask for. Exceptions must not cross into a plugin, so they wait
// here.
struct Launch : dh_launch {
  const Operator& op;
  const Call* call;
  Tensors& made;
  c10::IValue& number;
  c10::SmallVector<c10::DataPtr, 2> scratch_blocks;
  std::exception_ptr failure;
  std::optional<RandomState> first_draw;

  std::optional<at::Generator> generator() const { return call ? call->generator() : std::nullopt; }
};

template <class Service>
dh_status serve(dh_launch* base, Service service) noexcept {
  auto& launch = *static_cast<Launch*>(base);
  try {
    service(launch);
    return DH_OK;
  } catch (...) {
    launch.failure = std::current_exception();
    return DH_FAILED;
  }
}

dh_status give_scratch(dh_launch* base, size_t bytes, void** address) {
  return serve(base, [&](Launch& launch) {
    *address = launch.scratch_blocks.emplace_back(allocate(launch.card, bytes)).get();
  });
}

dh_status give_random(dh_launch* base, uint64_t increment, uint64_t* seed, uint64_t* offset) {
  return serve(base, [&](Launch& launch) {
    Stream::current(launch.card).forbid_in_capture("A random kernel that takes its seed by value");
    const RandomState state = draw(launch.generator(), launch.card, increment);
    if (!launch.first_draw) launch.first_draw = state;
    *seed = state.seed;
    *offset = state.offset;
  });
}

dh_status give_random_in_graph(dh_launch* base, uint64_t increment, void** seed, void** offset,
                               uint64_t* further_offset) {
  return serve(base, [&](Launch& launch) {
    Capture* capture = Stream::current(launch.card).capture();
    TORCH_CHECK(capture, "The kernel for ", launch.op.name,
                " called random_in_graph outside a capture.");
    const auto [generator, further] =
        draw_in_graph(*capture, launch.generator(), launch.card, increment);
    *seed = storage_address(generator.seed);
    *offset = storage_address(generator.offset);
    *further_offset = further;
  });
}

dh_status give_output(dh_launch* base, int32_t index, dh_dtype dtype, int32_t rank,
                      const int64_t* sizes, void** address) {
  return serve(base, [&](Launch& launch) {
    const Spec spec =
        contiguous_spec(c10::IntArrayRef(sizes, rank), static_cast<at::ScalarType>(dtype));
    const auto position = static_cast<size_t>(index);
    if (position == launch.made.size()) {
      launch.made.push_back(new_tensor(spec, launch.card));
    } else {
      TORCH_CHECK(
          position < launch.made.size() && spec.dtype == launch.made[position].scalar_type() &&
              c10::multiply_integers(spec.sizes) <= launch.made[position].numel(),
          "The kernel for ", launch.op.name, " may only add the next output, or shrink one.");
      at::Tensor& output = launch.made[position];
      restride(output, spec.sizes, spec.strides);
      output.storage().set_nbytes(output.nbytes());  // or files would hold the unused rest
    }
    *address = storage_address(launch.made[position]);
  });
}

void take_result(dh_launch* base, const dh_value* value) {
  c10::IValue& number = static_cast<Launch*>(base)->number;
  if (value->kind == DH_BOOLEAN) number = value->integer != 0;
  if (value->kind == DH_INTEGER) number = value->integer;
  if (value->kind == DH_REAL) number = value->real;
}

bool carries_no_value(const c10::Argument& declared) {
  c10::TypePtr type = declared.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::LayoutType ||
         type->kind() == c10::TypeKind::MemoryFormatType;
}

}  // namespace

bool exceeds_int64(const at::Scalar& number) {
  return number.type() == at::kUInt64 && number.toUInt64() > uint64_t{INT64_MAX};
}

KernelCall::KernelCall(const Kernel& kernel, const Operator& op, int card, bool reused)
    : kernel(kernel),
      description_{
          .size = sizeof(dh_call),
          .op = op.name.c_str(),
          .card = card,
          .reused = reused,
          .captured = Stream::current(card).capture() != nullptr,
          .modes = at::globalContext().deterministicAlgorithms() ? uint64_t{DH_DETERMINISTIC} : 0} {
}

KernelCall::~KernelCall() {
  if (prepared_ && kernel.entry.release && backend.may_release())
    kernel.entry.release(kernel.table.context, plan_);
}

template <class Item>
const Item* KernelCall::keep(const Item* items, size_t count) {
  Item* kept = std::pmr::polymorphic_allocator<Item>(&memory_).allocate(count);
  std::copy_n(items, count, kept);
  return kept;
}

dh_value* KernelCall::new_values(size_t count) {
  dh_value* values = std::pmr::polymorphic_allocator<dh_value>(&memory_).allocate(count);
  std::fill_n(values, count, dh_value{});
  return values;
}

dh_value KernelCall::tensor_value(const View& view, int slot) {
  const size_t rank = view.sizes.size();
  auto* tensor = static_cast<dh_tensor*>(
      memory_.allocate(sizeof(dh_tensor) + 2 * rank * sizeof(int64_t), alignof(dh_tensor)));
  auto* sizes = reinterpret_cast<int64_t*>(tensor + 1);
  int64_t end = view.offset + 1;
  bool empty = false;
  for (size_t dim = 0; dim < rank; ++dim) {
    sizes[dim] = view.sizes[dim];
    sizes[rank + dim] = view.strides[dim];
    end += (sizes[dim] - 1) * view.strides[dim];
    empty |= sizes[dim] == 0;
  }
  if (const dh_packing* packing = view.packing)
    end = c10::multiply_integers(c10::IntArrayRef(packing->storage_sizes, packing->storage_rank));
  *tensor = {static_cast<dh_dtype>(view.dtype),
             static_cast<int32_t>(c10::elementSize(view.dtype)),
             static_cast<int32_t>(rank),
             slot,
             view.storage,
             sizes,
             sizes + rank,
             view.offset,
             view.packing ? keep(view.packing, 1) : nullptr,
             empty ? 0 : std::max(end, view.storage_size)};
  return {.kind = DH_TENSOR, .tensor = tensor};
}

dh_value KernelCall::list_value(const dh_value* items, size_t count) {
  return {.kind = DH_LIST, .length = static_cast<int32_t>(count), .items = items};
}

dh_value KernelCall::number_value(const at::Scalar& number) {
  if (number.isBoolean()) return {.kind = DH_BOOLEAN, .integer = number.toBool()};
  if (number.isFloatingPoint() || exceeds_int64(number))
    return {.kind = DH_REAL, .real = number.toDouble()};
  if (number.isComplex()) {
    const auto value = number.toComplexDouble();
    return {.kind = DH_COMPLEX, .complex_parts = {value.real(), value.imag()}};
  }
  return {.kind = DH_INTEGER, .integer = number.toLong()};
}

dh_value KernelCall::plain_value(const c10::IValue& value, const c10::Argument& declared) {
  if (is_number(value))
    return value.isInt() && carries_no_value(declared) ? dh_value{}
                                                       : number_value(value.toScalar());
  if (value.isString()) {
    const std::string& text = value.toStringRef();
    return {.kind = DH_STRING, .string = keep(text.c_str(), text.size() + 1)};
  }
  if (!value.isList()) return {};
  const auto given = value.toListRef();
  const size_t count =
      given.size() == 1 && value.isIntList() ? declared.N().value_or(1) : given.size();
  dh_value* items = new_values(count);
  for (size_t i = 0; i < count; ++i)
    items[i] = plain_value(given[std::min(i, given.size() - 1)], declared);
  return list_value(items, count);
}

bool KernelCall::settle(dh_status status, const Operator& op, const Call* call) {
  if (status == DH_OK) return true;
  if (status != DH_DECLINED || has_run_)
    fail(status, kernel.table, call ? call->describe() : op.name);
  refusal = message_of(kernel.table);
  return false;
}

bool KernelCall::prepare(const Call& call, c10::ArrayRef<dh_value> arguments,
                         c10::ArrayRef<dh_value> outputs, int slot_count) {
  description_.argument_count = static_cast<int32_t>(arguments.size());
  description_.arguments = arguments.data();
  description_.output_count = static_cast<int32_t>(outputs.size());
  description_.outputs = outputs.data();
  description_.slot_count = slot_count;
  return prepared_ = settle(
             kernel.entry.prepare(kernel.table.context, kernel.address, &description_, &plan_),
             call.op, &call);
}

bool KernelCall::run(const Operator& op, const Call* call, void* const* addresses, Tensors& made,
                     c10::IValue& number) {
  const Stream stream = Stream::current(description_.card);
  const bool waits = op.waits && kernel.takes(DH_MAKES_OUTPUTS) && !description_.captured;
  if (waits) [[unlikely]] {
    note_sync(op.name.c_str());
    ++thread_state.observations;
    stream.has_waited_for_others() ? stream.synchronize() : stream.poll();
  }
  Launch launch{{sizeof(dh_launch), description_.card, stream.handle(), addresses, give_scratch,
                 give_random, give_output, take_result, give_random_in_graph},
                op,
                call,
                made,
                number};
  SpanTimer timer(op.name.c_str(), stream);
  dh_status status = DH_FAILED;
  try {
    status = kernel.entry.run(kernel.table.context, plan_, &launch);
  } catch (...) {
    if (!launch.failure) throw;  // a Python kernel's own
  }
  if (launch.failure) [[unlikely]] {
    std::rethrow_exception(launch.failure);
  }
  if (status == DH_OK) {
    timer.launched();
    wait_if_blocking(op.name.c_str(), stream);
    if (waits) after_host_wait();
  } else if (status == DH_DECLINED && launch.first_draw) {
    // Later calls do not reach this kernel, and must find the generator as this one does.
    put_back(launch.generator(), description_.card, *launch.first_draw);
  }
  return has_run_ = settle(status, op, call);
}

}  // namespace devicehub
