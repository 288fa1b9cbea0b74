#include "storage/copy.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "runtime/copy_bytes.h"
#include "runtime/pinned.h"
#include "storage/graph.h"
#include "storage/kernels.h"
#include "storage/lazy_clone.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

char* first_element(const at::Tensor& tensor) {
  return storage_address(tensor) + tensor.storage_offset() * tensor.itemsize();
}

Stream stream_of(const at::Tensor& tensor) {
  return Stream::current(resolve_card(tensor.get_device()));
}

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// Whether moving `to.nbytes()` bytes is the whole copy.
bool bytes_suffice(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() == from.dtype() && same_bits(to, from) && to.sizes() == from.sizes() &&
         to.is_non_overlapping_and_dense() && same_layout(to.sizes(), to.strides(), from.strides());
}

at::Tensor without_bits(const at::Tensor& tensor) {
  return tensor_on(tensor.storage(), tensor.dtype(), tensor.sizes(), tensor.strides(),
                   tensor.storage_offset());
}

// Host memory laid out like `tensor`, gaps included.
at::Tensor host_twin(const at::Tensor& tensor) {
  const auto memory =
      at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  return rebased(tensor, memory.storage(), 0);
}

at::Tensor download_span(const at::Tensor& from) {
  at::Tensor host = host_twin(from);
  copy_bytes(first_element(host), first_element(from), span_bytes(from), DH_TO_HOST,
             stream_of(from), true);
  return host;
}

// A copy of a tensor with gaps into one without, if the plugin has a kernel for it.
at::Tensor compacted(const at::Tensor& from) {
  if (span_bytes(from) <= from.nbytes()) return from;
  at::Tensor dense = new_tensor(dense_like(from, from.scalar_type()), from.get_device());
  if (!storage_kernels.try_copy(dense, without_bits(from))) return from;
  dense._set_conj(from.is_conj());
  dense._set_neg(from.is_neg());
  return dense;
}

// Whether a copy can go on after the call has returned, which needs `host` to outlive it.
bool can_defer(const at::Tensor& host, Stream stream) {
  Capture* capture = stream.capture();
  if (!capture) return hold_pinned(host.const_data_ptr(), stream);
  capture->host_memory.push_back(host.storage());
  return is_pinned(host.const_data_ptr());
}

// A lone number becomes a constant of the graph, as it does when a kernel takes it directly.
void upload_constant(const at::Tensor& to, const at::Tensor& number) {
  const at::Tensor pinned = at::detail::empty_generic(number.sizes(), pinned_allocator(),
                                                      c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                      to.scalar_type(), std::nullopt);
  const at::Tensor arrived = new_tensor(spec_of(pinned), to.get_device());
  copy(arrived, pinned.copy_(number), true);
  copy(to, arrived);
}

void download(const at::Tensor& to, const at::Tensor& source, bool non_blocking) {
  const at::Tensor from = compacted(source);
  if (!bytes_suffice(to, from)) {
    to.copy_(download_span(from));
    return;
  }
  const Stream stream = stream_of(from);
  // Through mutable_data_ptr, so that a copy-on-write tensor is made its own first.
  void* host = to.mutable_data_ptr();
  copy_bytes(host, first_element(from), to.nbytes(), DH_TO_HOST, stream,
             !(non_blocking && can_defer(to, stream)));
}

void upload(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const Stream stream = stream_of(to);
  if (stream.capture() && from.dim() == 0 && !is_pinned(from.const_data_ptr()))
    return upload_constant(to, from);
  if (bytes_suffice(to, from)) {
    const void* host = from.const_data_ptr();
    copy_bytes(first_element(to), host, to.nbytes(), DH_TO_DEVICE, stream,
               !(non_blocking && can_defer(from, stream)));
    return;
  }
  if (!to.is_non_overlapping_and_dense() && !to.is_conj() && !to.is_neg()) {
    const at::Tensor dense = new_tensor(dense_like(to, to.scalar_type()), stream.card);
    upload(dense, from, non_blocking);
    if (storage_kernels.try_copy(to, dense)) return;
  }
  // What lies in the gaps has to be carried along.
  const at::Tensor host = to.is_non_overlapping_and_dense() ? host_twin(to) : download_span(to);
  host.copy_(from);
  copy_bytes(first_element(to), first_element(host), span_bytes(to), DH_TO_DEVICE, stream, true);
}

void copy_on_card(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_alias_of(from) && spans_meet(to, from) && !backend.cpu_kernels) {
    const at::Tensor aside = new_tensor(dense_like(from, from.scalar_type()), from.get_device());
    copy_on_card(aside, from);
    copy_on_card(to, aside);
  } else if (bytes_suffice(to, from) && !backend.cpu_kernels) {
    copy_bytes(first_element(to), first_element(from), to.nbytes(), DH_ON_DEVICE, stream_of(to),
               false);
  } else if (backend.cpu_kernels ||
             !(to.is_conj() || to.is_neg() || from.is_conj() || from.is_neg())) {
    storage_kernels.copy(to, from);
  } else {
    const at::Tensor plain = without_bits(to);
    copy(plain, without_bits(from));
    if (to.is_conj() != from.is_conj() && to.is_complex()) plain.conj_physical_();
    if (to.is_neg() != from.is_neg()) plain.neg_();
  }
}

void copy_between_cards(const at::Tensor& to, const at::Tensor& source) {
  TORCH_CHECK(!capture_of_this_thread(),
              "A copy between cards cannot be captured into a graph: move it out of the capture.");
  const auto& api = backend.allocator;
  const at::Tensor from = compacted(source);
  if (api.copy_between_cards) {
    const Spec spec = spec_of(from);
    const at::Tensor arrived = bytes_suffice(to, from)
                                   ? to
                                   : rebased(from, new_tensor(spec, to.get_device()).storage(), 0);
    stream_of(from).synchronize();
    stream_of(to).synchronize();
    const dh_status status =
        api.copy_between_cards(api.table.context, to.get_device(), first_element(arrived),
                               from.get_device(), first_element(from), span_bytes(from));
    if (status != DH_DECLINED) {
      check(status, api.table, "a copy between cards");
      if (!arrived.is_same(to)) copy_on_card(to, arrived);
      return;
    }
  }
  upload(to, download_span(from), false);
}

bool is_packed(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && packed_layout(tensor.storage());
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

void copy_packed(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (is_packed(to) != is_packed(from) && to.device() == from.device() && bytes_suffice(to, from) &&
      covers_storage(to) && covers_storage(from)) {
    repack(to.storage(), from.storage());
  } else if (is_packed(from)) {
    copy(to, rebased(from, unpacked(from.storage()), from.storage_offset()), non_blocking);
  } else {
    const c10::Storage base = covers_storage(to)
                                  ? new_storage(to.get_device(), to.storage().nbytes())
                                  : unpacked(to.storage());
    copy(rebased(to, base, to.storage_offset()), from, non_blocking);
    repack(to.storage(), base);
  }
}

void check_copy(const at::Tensor& to, const at::Tensor& from) {
  TORCH_CHECK(!to._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using `.clone()`.");
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.sizes() != from.sizes()) from.expand(to.sizes());  // raises unless it broadcasts
  at::assert_no_internal_overlap(to);
  at::assert_no_partial_overlap(to, from);
  for (const at::Tensor* tensor : {&to, &from}) {
    if (tensor->is_privateuseone()) check_within_storage(*tensor);
  }
}

template <class Number>
Number download_first(const at::Tensor& tensor) {
  check_within_storage(tensor);
  Number number{};
  copy_bytes(&number, first_element(tensor), sizeof number, DH_TO_HOST, stream_of(tensor), true);
  return number;
}

}  // namespace

void copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_same(from) || to.is_meta()) return;
  check_copy(to, from);
  if (thread_state.inferring_shapes) {
    if (!to.is_privateuseone()) throw ShapeDependsOnData();
    return;
  }
  if (to.numel() == 0) return;
  if (lazy_reference_count && to.is_privateuseone()) materialize(to.storage());
  if (Capture* capture = capture_count ? capture_of_this_thread() : nullptr) {
    note_use(*capture, to);
    note_use(*capture, from);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (from._is_zerotensor()) {
    to.zero_();
  } else if (is_packed(to) || is_packed(from)) {
    copy_packed(to, from, non_blocking);
  } else if (to.device() == from.device()) {
    if (first_element(to) != first_element(from) || !bytes_suffice(to, from))
      copy_on_card(to, from);
  } else if (to.is_cpu()) {
    download(to, from, non_blocking);
  } else if (from.is_cpu()) {
    upload(to, from, non_blocking);
  } else if (to.is_privateuseone() && from.is_privateuseone()) {
    copy_between_cards(to, from);
  } else {
    to.copy_(from.cpu());  // another kind of accelerator
  }
}

at::Scalar read_first(const at::Tensor& tensor) {
  const bool is_plain = !is_packed(tensor) && !tensor.is_conj() && !tensor.is_neg() &&
                        !tensor._is_zerotensor() && !thread_state.inferring_shapes;
  // A tensor to copy into would cost as much again as the copy.
  switch (is_plain ? tensor.scalar_type() : at::ScalarType::Undefined) {
    case at::kFloat:
      return download_first<float>(tensor);
    case at::kLong:
      return download_first<int64_t>(tensor);
    case at::kBool:
      return download_first<uint8_t>(tensor) != 0;
    default:
      const at::Tensor host = at::detail::empty_cpu({}, tensor.scalar_type());
      copy(host, tensor.dim() ? tensor.as_strided({}, {}) : tensor);
      return host.item();
  }
}

}  // namespace devicehub
