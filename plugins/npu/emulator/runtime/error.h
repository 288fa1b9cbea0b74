// CANN's status codes, and the exception that carries one to the edge of the library.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace emulator {

enum Status : int32_t {
  kSuccess = 0,
  kBadArgument = 107000,
  kRepeatedInit = 100002,
  kNoLegacyOperator = 100024,
  kBadDevice = 107001,
  kNoContext = 107002,
  kForeignStream = 107003,
  kCaptureDependency = 107024,
  kStreamUnjoined = 107025,
  kStreamCaptured = 107027,
  kEventCaptured = 107028,
  kStreamNotCaptured = 107029,
  kIllegalInCapture = 107030,
  kImplicitInCapture = 107031,
  kCaptureConflict = 107032,
  kCaptureUnmatched = 107036,
  kCaptureWrongThread = 107038,
  kNullPointer = 161001,
  kRefused = 161002,
  kUnsupported = 207000,
  kOutOfMemory = 207001,
  kOutOfEvents = 207007,
  kOutOfStreams = 207008,
  kCardLost = 507010,
  kInternal = 507899,
  // For operators. torch_npu takes kUnsupported for a warning about the driver, and goes on.
  kNotEmulated = kInternal,
  kCaptureInvalidated = 507903,
  kKernelFault = 507015,
  kNotRepeatable = 561000,
  kGeneratedTilingRefused = 561002,
  kTilingRefused = 561103,
};

struct Error : std::runtime_error {
  Error(Status code, const std::string& message) : std::runtime_error(message), status(code) {}
  Status status;
};

void append(std::string& to, std::string_view piece);
void append(std::string& to, std::span<const int64_t> numbers);
void append(std::string& to, const void* address);
inline void append(std::string& to, const char* piece) { append(to, std::string_view(piece)); }
template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
void append(std::string& to, T number) {
  to += std::to_string(number);
}

template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::string result;
  (append(result, pieces), ...);
  return result;
}

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status, const Pieces&... pieces) {
  throw Error(status, text(pieces...));
}

template <class... Pieces>
void require(bool condition, Status status, const Pieces&... pieces) {
  if (!condition) [[unlikely]] {
    fail(status, pieces...);
  }
}

// What an argument points to.
template <class T>
T& pointee(T* pointer) {
  require(pointer, kBadArgument, "an argument is null");
  return *pointer;
}

}  // namespace emulator
