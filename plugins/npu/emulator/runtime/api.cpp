#include "runtime/api.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

namespace emulator {
namespace {

// Pointers, because exit destroys a thread's objects before clients make their last calls.
thread_local std::string* pending_members = nullptr;
constexpr size_t kLongestMessage = 4096;
thread_local char recent_error[kLongestMessage];
thread_local bool recent_error_was_read = true;

Status remember(const char* call, Status status, const char* message) {
  // Unread texts pile up, as CANN's do.
  const size_t used = std::exchange(recent_error_was_read, false) ? 0 : std::strlen(recent_error);
  const size_t start = used < kLongestMessage / 2 ? used : 0;
  std::snprintf(recent_error + start, kLongestMessage - start, "%s (emulated): %s\n", call,
                message);
  if (tracing()) traceMembers(text("\"error\":", jsonString(message)));
  return status;
}

}  // namespace

void append(std::string& to, std::string_view piece) { to += piece; }

void append(std::string& to, std::span<const int64_t> numbers) {
  to += '[';
  for (size_t i = 0; i < numbers.size(); ++i) to += text(i ? ", " : "", numbers[i]);
  to += ']';
}

void append(std::string& to, const void* address) {
  char digits[24];
  std::snprintf(digits, sizeof digits, "%p", address);
  to += digits;
}

std::string jsonString(std::string_view raw) {
  std::string result = "\"";
  for (const unsigned char c : raw) {
    char escaped[8];
    const bool plain = c >= ' ' && c < 0x7f && c != '"' && c != '\\';
    std::snprintf(escaped, sizeof escaped, plain ? "%c" : "\\u%04x", c);
    result += escaped;
  }
  return result + '"';
}

Status report(const char* call) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return remember(call, error.status, error.what());
  } catch (const std::exception& error) {
    return remember(call, kInternal, error.what());
  }
}

int traceFile() {
  static const int file = [] {
    const int opened =
        open(settings.trace.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    require(opened >= 0, kBadArgument, "cannot write the trace to ", settings.trace, ": ",
            std::strerror(errno));
    return opened;
  }();
  return file;
}

void traceMembers(const std::string& members) {
  if (!pending_members) pending_members = new std::string;
  *pending_members += "," + members;
}

void traceCall(const char* call, Status status) noexcept {
  const std::string line =
      text("{\"call\":\"", call, "\",\"status\":", status, ",\"pid\":", getpid(),
           ",\"thread\":", gettid(), pending_members ? *pending_members : "", "}\n");
  delete std::exchange(pending_members, nullptr);
  try {
    // One appending write keeps the lines of threads and processes whole.
    if (write(traceFile(), line.data(), line.size()) < 0) std::perror("emulator: trace");
  } catch (const Error&) {
    // aclInit has reported that the file cannot be opened.
  }
}

ACL_API const char* aclGetRecentErrMsg() {
  return std::exchange(recent_error_was_read, true) ? nullptr : recent_error;
}

}  // namespace emulator
