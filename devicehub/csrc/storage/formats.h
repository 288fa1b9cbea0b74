// Changing the format of a tensor or of its storage.
#pragma once

#include <ATen/core/Tensor.h>

namespace devicehub {

// These two return the plugin's reason where it refused the format, and then give the base format.
std::pair<at::Tensor, std::string> cast_format(const at::Tensor& tensor, std::optional<int> format);
std::string convert_storage(const at::Tensor& tensor, std::optional<int> format);

// Before anything but the storage gets its address: brings it to the base format, for good.
void export_address(const c10::Storage& storage);

}  // namespace devicehub
