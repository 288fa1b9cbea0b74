// Storages in a plugin's formats. A packed storage keeps the byte count of the contiguous tensor
// that it stands for, so views, bounds checks and files know nothing of the packing.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/allocator.h"

namespace devicehub {

// Null in the base format, and for a format that is only a label.
inline const dh_packing* packed_layout(const c10::Storage& storage) {
  if (!backend.storage.lay_out) return nullptr;
  const dh_packing* packing = packing_of(storage.data_ptr());
  return packing && !packing->plain ? packing : nullptr;
}

// The storage itself in the base format, otherwise a base-format copy of it.
c10::Storage unpacked(const c10::Storage& storage);

// Moves a whole storage's data; exactly one of the two is packed.
void repack(const c10::Storage& to, const c10::Storage& from);

// These two return the plugin's reason where it refused the format, and then give the base format.
std::pair<at::Tensor, std::string> cast_format(const at::Tensor& tensor, std::optional<int> format);
std::string convert_storage(const at::Tensor& tensor, std::optional<int> format);

// Before anything but the storage gets its address: brings it to the base format, for good.
void export_address(const c10::Storage& storage);

}  // namespace devicehub
