#include "storage/formats.h"

#include <c10/util/accumulate.h>

#include "runtime/copy_bytes.h"
#include "storage/copy.h"
#include "storage/graph.h"
#include "storage/lazy_clone.h"
#include "storage/tensors.h"

namespace devicehub {
namespace {

struct Layout {
  std::optional<dh_packing> packing;
  std::string refusal;
};

Layout lay_out(std::optional<int> format, at::ScalarType dtype, c10::IntArrayRef sizes) {
  if (!format) return {};
  const auto& api = backend.storage;
  TORCH_CHECK(api.lay_out, backend.name, " has no storage formats.");
  if (sizes.size() > DH_MAX_PACKED_RANK) return {{}, "it has too many dimensions"};
  dh_packing packing{*format, static_cast<dh_dtype>(dtype), static_cast<int32_t>(sizes.size())};
  std::copy(sizes.begin(), sizes.end(), packing.sizes);
  const dh_status status = api.lay_out(api.table.context, &packing);
  if (status == DH_DECLINED) return {{}, message_of(api.table)};
  check(status, api.table, "laying out a format");
  return {packing, {}};
}

// A copy of the base-format storage `base` in another layout.
c10::DataPtr laid_out(const c10::Storage& base, const std::optional<dh_packing>& packing) {
  const int card = base.device().index();
  const bool moves = packing && !packing->plain;
  size_t bytes = base.nbytes();
  if (moves) {
    bytes = c10::elementSize(static_cast<at::ScalarType>(packing->dtype)) *
            c10::multiply_integers(packing->storage_sizes,
                                   packing->storage_sizes + packing->storage_rank);
  }
  // Even a tensor of no elements needs a block, to keep its format in.
  const c10::Storage result =
      storage_over(allocate(card, std::max<size_t>(bytes, 1)), base.nbytes());
  if (packing) set_packing(result.data_ptr(), *packing);
  if (moves) {
    repack(result, base);
  } else {
    copy_bytes(result.data_ptr().get(), base.data(), bytes, DH_ON_DEVICE, Stream::current(card),
               false);
  }
  return std::move(result.mutable_data_ptr());
}

void move_to_layout(const c10::Storage& storage, const std::optional<dh_packing>& packing) {
  prepare_to_move(storage);
  record_stream(storage.data_ptr(), Stream::current(storage.device().index()));
  storage.set_data_ptr_noswap(laid_out(unpacked(storage), packing));
}

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_contiguous() && tensor.storage_offset() == 0 &&
         tensor.nbytes() == tensor.storage().nbytes();
}

void check_dense_on_device(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.device().type() == kDeviceType && tensor.layout() == at::kStrided,
              "Only dense tensors on ", backend.name, " have a format; this one is ",
              tensor.layout(), " on ", tensor.device(), ".");
  check_within_storage(tensor);
}

}  // namespace

std::pair<at::Tensor, std::string> cast_format(const at::Tensor& tensor,
                                               std::optional<int> format) {
  check_dense_on_device(tensor);
  const Spec spec = contiguous_spec(tensor.sizes(), tensor.scalar_type());
  const auto [packing, refusal] = lay_out(format, spec.dtype, spec.sizes);
  Capture* capture = Stream::current(tensor.get_device()).capture();
  if (capture) note_use(*capture, tensor);
  at::Tensor base = tensor;
  if (!fills_storage(tensor) || tensor.is_conj() || tensor.is_neg()) {
    base = new_tensor(spec, tensor.get_device());
    copy(base, tensor);
  }
  c10::Storage storage = storage_over(laid_out(unpacked(base.storage()), packing), base.nbytes());
  at::Tensor result = tensor_on(std::move(storage), base.dtype(), spec.sizes, spec.strides, 0);
  if (capture) note_use(*capture, result);
  return {std::move(result), refusal};
}

std::string convert_storage(const at::Tensor& tensor, std::optional<int> format) {
  check_dense_on_device(tensor);
  const c10::Storage& storage = tensor.storage();
  const dh_packing* before = packing_of(storage.data_ptr());
  Layout layout;
  if (fills_storage(tensor)) {
    layout = lay_out(format, tensor.scalar_type(), tensor.sizes());
  } else if (before) {
    layout = lay_out(format, static_cast<at::ScalarType>(before->dtype),
                     c10::IntArrayRef(before->sizes, before->rank));
  } else if (format) {
    layout.refusal =
        "it is a view of part of a storage, or not contiguous, and so cannot be converted in place";
  }
  if (!before && !layout.packing) return layout.refusal;
  if (is_shared_by_address(storage.data_ptr()))
    return "its address is shared, through DLPack, a slice of its storage or a handle";
  move_to_layout(storage, layout.packing);
  return layout.refusal;
}

void export_address(const c10::Storage& storage) {
  if (packed_layout(storage)) {
    TORCH_CHECK(!is_shared_by_address(storage.data_ptr()),
                "Other processes share this tensor in its format, so its bytes cannot be put in "
                "order for DLPack or a slice of its storage: use a clone.");
    move_to_layout(storage, std::nullopt);
  }
  materialize(storage);
  mark_exported(storage.data_ptr());
}

}  // namespace devicehub
