#include "dispatch/fallback.h"

#include <ATen/ops/_nested_view_from_buffer.h>
#include <ATen/ops/copy_sparse_to_sparse.h>
#include <c10/core/CPUAllocator.h>

#include "dispatch/decompose.h"
#include "dispatch/missing_kernels.h"
#include "dispatch/routes.h"
#include "runtime/copy_bytes.h"
#include "runtime/generator.h"
#include "storage/copy.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool has_memory(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && is_dense(tensor) && !tensor._is_zerotensor();
}

// Its whole buffer moves, since `to` takes only a contiguous one.
at::Tensor nested_on(c10::Device device, const at::Tensor& nested) {
  return at::_nested_view_from_buffer(nested.values().to(device), nested._nested_tensor_size(),
                                      nested._nested_tensor_strides(),
                                      nested._nested_tensor_storage_offsets());
}

// Leaves out the repeats of an expanded tensor, which `copy` refuses to write.
at::Tensor distinct_elements(const at::Tensor& tensor, c10::IntArrayRef strides) {
  at::Tensor distinct = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (strides[dim] == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct;
}

// A call as the CPU sees it. Tensors that share a storage on the device share one here, so that
// aliasing and overlap behave as they do on the CPU.
class HostCall {
 public:
  HostCall(Call& call, bool alias) : call_(call), alias_(alias), mirrors_(call.tensors.size()) {
    if (alias) Stream::current(call.card).synchronize();
    for (size_t i = 0; i < call.tensors.size(); ++i) {
      if (has_memory(*call.tensors[i].tensor))
        cover(*call.tensors[i].tensor, mirrors_[call_.storages[i]]);
    }
    for (Mirror& mirror : mirrors_) {
      if (mirror.device) fill(mirror);
    }
    const auto& declared = call.op.schema().arguments();
    stack_.reserve(declared.size());
    for (size_t i = 0; i < declared.size(); ++i)
      stack_.push_back(to_host(call.arguments()[i], declared[i]));
  }

  void run() {
    if (call_.op.sparse) {
      call_.op.handle.callBoxed(stack_);
    } else {
      call_.op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    }
  }

  void finish() {
    const Operator& op = call_.op;
    for (size_t i = 0; i < host_tensors_.size(); ++i) {
      if (op.writes(call_.tensors[i].argument))
        write_back(*call_.tensors[i].tensor, host_tensors_[i]);
    }
    for (size_t i = 0; i < stack_.size(); ++i) {
      stack_[i] =
          op.returned[i] >= 0
              ? call_.argument(op.returned[i])
              : map_tensors(stack_[i], [this](const at::Tensor& host) { return to_device(host); });
    }
    torch::jit::drop(call_.stack, op.argument_count);
    std::move(stack_.begin(), stack_.end(), std::back_inserter(call_.stack));
  }

 private:
  struct Mirror {
    const c10::Storage* device = nullptr;
    size_t begin = SIZE_MAX;  // the bytes of it that the call can reach
    size_t end = 0;
    c10::Storage host;
    bool aliased = false;
  };

  void cover(const at::Tensor& tensor, Mirror& mirror) {
    constexpr size_t kAlignment = 64;
    check_within_storage(tensor);
    mirror.device = &tensor.unsafeGetTensorImpl()->unsafe_storage();
    const size_t begin = tensor.storage_offset() * tensor.itemsize();
    mirror.begin = std::min(mirror.begin, begin / kAlignment * kAlignment);
    if (tensor.numel() > 0) mirror.end = std::max(mirror.end, begin + span_bytes(tensor));
  }

  void fill(Mirror& mirror) {
    mirror.aliased = alias_ && !packed_layout(*mirror.device);
    c10::DataPtr memory;
    size_t bytes = 0;
    if (mirror.aliased) {
      mirror.begin = 0;
      bytes = mirror.device->nbytes();
      memory = {mirror.device->data_ptr().get(), c10::DeviceType::CPU};
    } else {
      bytes = mirror.end - std::min(mirror.begin, mirror.end);
      memory = c10::GetCPUAllocator()->allocate(bytes);
      const c10::Storage base = unpacked(*mirror.device);
      copy_bytes(memory.get(), static_cast<const char*>(base.data()) + mirror.begin, bytes,
                 DH_TO_HOST, Stream::current(call_.card), true);
    }
    mirror.host =
        c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                              std::move(memory), c10::GetCPUAllocator(), true);
  }

  at::Tensor to_host(const at::Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    if (tensor.is_nested()) return nested_on(at::kCPU, tensor);
    if (!has_memory(tensor)) return tensor.cpu();
    // Some kernels ask whether two arguments are the very same tensor.
    for (size_t i = 0; i < std::min<size_t>(host_tensors_.size(), 8); ++i) {
      if (call_.tensors[i].tensor->is_same(tensor)) return host_tensors_[i];
    }
    const Mirror& mirror = mirrors_[call_.storages[host_tensors_.size()]];
    return rebased(tensor, mirror.host, tensor.storage_offset() - mirror.begin / tensor.itemsize());
  }

  c10::IValue to_host(const c10::IValue& value, const c10::Argument& declared) {
    if (value.isDevice()) return c10::Device(c10::DeviceType::CPU);
    if (value.isGenerator() || (value.isNone() && declared.name() == "generator")) {
      return cpu_generator_for(draw(call_.generator(), call_.card, 1));
    }
    return map_tensors(value, [this](const at::Tensor& tensor) {
      const at::Tensor& host = host_tensors_.emplace_back(to_host(tensor));
      // Some sparse kernels keep what their backward needs only if it will be needed.
      if (call_.op.sparse && tensor.is_privateuseone() && tensor.requires_grad())
        host.set_requires_grad(true);
      return host;
    });
  }

  void write_back(const at::Tensor& device, const at::Tensor& host) {
    if (device.is_sparse()) {
      at::copy_sparse_to_sparse_(const_cast<at::Tensor&>(device), to_device(host));
    } else if (device.is_nested()) {
      device.values().copy_(host.values());
    } else if (!is_dense(device)) {
      const at::Tensor result = to_device(host);
      device.resize_as_sparse_(result).copy_(result);
    } else {
      const bool in_place = host.storage().data() == device.storage().data();
      if (device.sizes() != host.sizes() || device.strides() != host.strides()) {
        restride(device, host.sizes(), host.strides());
      }
      // linalg_lu_solve conjugates its destination by flipping the flag.
      if (in_place) device._set_conj(host.is_conj());
      if (!in_place)
        copy(distinct_elements(device, host.strides()), distinct_elements(host, host.strides()));
    }
  }

  at::Tensor to_device(const at::Tensor& host) {
    TORCH_CHECK_NOT_IMPLEMENTED(!host.is_quantized() && !host.is_mkldnn(), call_.op.name,
                                " makes a kind of tensor that cannot live on ", backend.name,
                                ": move its arguments to the CPU.");
    if (host.is_nested()) return nested_on(device_of(call_.card), host);
    if (!is_dense(host) || host._is_zerotensor()) return host.to(device_of(call_.card));
    for (const Mirror& mirror : mirrors_) {
      if (mirror.device && host.storage().is_alias_of(mirror.host)) {
        return rebased(host, *mirror.device,
                       host.storage_offset() + mirror.begin / host.itemsize());
      }
    }
    const c10::Storage& storage = host.storage();
    // A plugin's further kernels and its copies can reach only the memory that it allocated.
    if (backend.cpu_kernels && !backend.has_kernels && !backend.asynchronous() &&
        !thread_state.pool[call_.card] && host.use_count() == 1 && storage.use_count() == 1 &&
        storage.allocator() == c10::GetCPUAllocator()) {
      const size_t bytes = storage.nbytes();
      return rebased(
          host,
          storage_over(adopt(call_.card, std::move(storage.mutable_data_ptr()), bytes), bytes),
          host.storage_offset());
    }
    const size_t bytes = span_bytes(host);
    c10::DataPtr memory = allocate(call_.card, bytes);
    copy_bytes(memory.get(), host.const_data_ptr(), bytes, DH_TO_DEVICE,
               Stream::current(call_.card), !alias_ || backend.asynchronous());
    return rebased(host, storage_over(std::move(memory), bytes), 0);
  }

  const InsideKernel inside_;
  Call& call_;
  const bool alias_;

  c10::SmallVector<Mirror, 4> mirrors_;           // by storage number
  c10::SmallVector<at::Tensor, 8> host_tensors_;  // one for each of the call's tensors
  Stack stack_;
};

// Whether a card would have to tell the host something. Indexing does so only for a mask.
bool depends_on_values(const Call& call) {
  const auto is_mask = [](const Call::Item& item) {
    return item.argument == 1 && item.tensor->element_size() == 1;
  };
  return call.op.waits &&
         (call.op.name != "aten::index.Tensor" || std::ranges::any_of(call.tensors, is_mask));
}

}  // namespace

void run_cpu_kernel(Call& call) {
  call.check_devices();
  if (try_as_cuda_does(call)) return;
  if (sync_debug_mode && depends_on_values(call)) note_sync(call.op.name.c_str());
  HostCall host(call, true);
  const Stream stream = Stream::current(call.card);
  SpanTimer timer(call.op.name.c_str(), stream);
  host.run();
  timer.launched();
  wait_if_blocking(call.op.name.c_str(), stream);
  count_route(call.op, Route::kNative);
  host.finish();
}

void fall_back(Call& call, const std::string& reason) {
  if (backend.cpu_kernels && call.op.runs_on_cpu) return run_cpu_kernel(call);
  if (try_as_cuda_does(call)) return;
  abandon_attempt(call.op, reason);
  TORCH_CHECK(!Stream::current(call.card).capture_for_work(), call.op.name,
              " cannot be captured into a graph: it runs on the CPU, because ", reason, ".");
  TORCH_CHECK_NOT_IMPLEMENTED(call.op.runs_on_cpu, call.op.name, " cannot run on ", backend.name,
                              ": ", reason, ", and it has no CPU kernel either.");
  if (backend.allocator.host_addressable) note_sync(call.op.name.c_str());
  const MissingKernelTimer timer(call, reason);
  // The CPU goes first, on copies if the fallback is forbidden, so that an invalid call is
  // reported as what it is and nothing has changed when either error is raised.
  HostCall host(call,
                backend.allocator.host_addressable && fallback_policy() != FallbackPolicy::kError);
  host.run();
  note_fallback(call.op, reason);
  host.finish();
}

}  // namespace devicehub
