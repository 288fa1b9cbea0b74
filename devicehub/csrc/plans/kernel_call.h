// A plugin's kernel, prepared for one call: the C ABI's view of the arguments, and the launch.
#pragma once

#include <memory_resource>

#include "calls/call.h"

namespace devicehub {

// A tensor as the kernel is to see it.
struct View {
  at::ScalarType dtype;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  int64_t offset = 0;
  int storage = -1;
  const dh_packing* packing = nullptr;
  int64_t storage_size = 0;  // in elements; 0 if it is taken to end with the view
};

// A uint64 that dh_value's integer cannot hold. A kernel gets it as a real number.
bool exceeds_int64(const at::Scalar& number);

class KernelCall {
 public:
  KernelCall(const Kernel& kernel, const Operator& op, int card, bool reused);
  KernelCall(const KernelCall&) = delete;
  ~KernelCall();

  // What these return lives as long as the object.
  dh_value* new_values(size_t count);
  dh_value tensor_value(const View& view, int slot);
  dh_value plain_value(const c10::IValue& value, const c10::Argument& declared);
  static dh_value list_value(const dh_value* items, size_t count);
  static dh_value number_value(const at::Scalar& number);

  // Both give false, and leave the reason in `refusal`, where the kernel declines.
  bool prepare(const Call& call, c10::ArrayRef<dh_value> arguments, c10::ArrayRef<dh_value> outputs,
               int slot_count);
  // A list of launches has no `call`, and draws from the card's default generator.
  bool run(const Operator& op, const Call* call, void* const* addresses, Tensors& made,
           c10::IValue& number);

  const dh_call& description() const { return description_; }

  const Kernel& kernel;
  std::string refusal;

 private:
  template <class Item>
  const Item* keep(const Item* items, size_t count);
  bool settle(dh_status status, const Operator& op, const Call* call);

  alignas(std::max_align_t) std::byte first_block_[768];
  std::pmr::monotonic_buffer_resource memory_{first_block_, sizeof first_block_};
  dh_call description_;
  void* plan_ = nullptr;
  bool prepared_ = false;
  bool has_run_ = false;
};

}  // namespace devicehub
