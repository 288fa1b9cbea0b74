#include "plans/plan_check.h"

#include <sstream>

namespace devicehub {
namespace {

void print(std::ostream& text, const dh_tensor& tensor) {
  const c10::IntArrayRef sizes(tensor.sizes, tensor.rank), strides(tensor.strides, tensor.rank);
  text << describe(Spec{static_cast<at::ScalarType>(tensor.dtype), c10::DimVector(sizes),
                        c10::DimVector(strides)});
  text << " at " << tensor.offset << " of storage " << tensor.storage << " of "
       << tensor.storage_size << " elements in slot " << tensor.slot;
  if (const dh_packing* packing = tensor.packing)
    text << " in format " << packing->format << c10::IntArrayRef(packing->sizes, packing->rank);
}

void print(std::ostream& text, const dh_value* values, int32_t count) {
  text << " (";
  for (const dh_value& value : c10::ArrayRef(values, count)) {
    text << " ";
    if (value.kind == DH_TENSOR) print(text, *value.tensor);
    if (value.kind == DH_BOOLEAN) text << (value.integer ? "true" : "false");
    if (value.kind == DH_INTEGER) text << value.integer;
    if (value.kind == DH_REAL) text << value.real;
    if (value.kind == DH_COMPLEX) text << value.complex_parts[0] << "+" << value.complex_parts[1];
    if (value.kind == DH_STRING) text << value.string;
    if (value.kind == DH_LIST) print(text, value.items, value.length);
    text << ",";
  }
  text << ")";
}

}  // namespace

std::string decisions_of(Plan& plan, const Call& call) {
  constexpr const char* kSteps[] = {"an adaptation", "a kernel",        "no work", "a resize",
                                    "a flat result", "a decomposition", "the CPU"};
  if (plan.step == Plan::Step::kAdapt) plan.find_kernel(call);
  std::ostringstream text;
  text << std::hexfloat << describe(plan.results) << " and " << kSteps[static_cast<int>(plan.step)];
  if (plan.step != Plan::Step::kKernel) return text.str();
  const dh_call& seen = plan.kernel->description();
  text << ", after " << plan.next_adaptation << " adaptations, on card " << seen.card
       << " in the modes " << seen.modes << ", given";
  print(text, seen.arguments, seen.argument_count);
  print(text, seen.outputs, seen.output_count);
  for (const Slot& slot : plan.slots)
    text << " " << slot.source << (slot.load ? " loaded" : "") << (slot.store ? " stored" : "");
  for (const Spec& spec : plan.temporaries) text << " " << describe(spec);
  return text.str();
}

}  // namespace devicehub
