#include "errors.h"

#include <cstdarg>
#include <cstdio>

namespace npu {
namespace {

thread_local char last_message[2048];

}  // namespace

const char* message(void*) { return last_message; }

void stop(dh_status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(last_message, sizeof last_message, format, values);
  va_end(values);
  throw Stop{status};
}

void stop_for_cann(dh_status status, acl::Status code, const char* call, const char* phase) {
  const char* text = runtime->aclGetRecentErrMsg();
  stop(status, "%s%s returned error %d: %s", call, phase, code,
       text && *text ? text : "CANN gave no message");
}

void forget_cann_message() { runtime->aclGetRecentErrMsg(); }

dh_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const Stop& stop) {
    return stop.status;
  } catch (const std::exception& error) {
    std::snprintf(last_message, sizeof last_message, "%s", error.what());
    return DH_FAILED;
  }
}

}  // namespace npu
