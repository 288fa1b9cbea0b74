// Versions, and the options that clients set at start-up.
#include "runtime/options.h"

#include <array>
#include <atomic>
#include <cstdio>

#include "runtime/device.h"

namespace emulator {
namespace {

constexpr size_t kVersionSize = 128, kVersionPartSize = 64;
constexpr int kDriverPackage = 7;

// Every kernel here is deterministic already, so the trace shows what a card would have chosen.
std::array<std::atomic<int64_t>, 8> system_options;

std::atomic<int64_t>& systemOption(int option) {
  require(static_cast<size_t>(option) < system_options.size(), kBadArgument, "no option ", option);
  return system_options[option];
}

void writeVersion(char* to, bool of_driver) {
  const std::string release = text(settings.cann / 10, ".", settings.cann % 10, ".0");
  std::snprintf(&pointee(to), kVersionSize, "%s", of_driver ? kDriverVersion : release.c_str());
}

}  // namespace

bool isDeterministic() { return system_options[0] == 1; }

struct PackageVersion {
  char whole[kVersionSize];
  char parts[4][kVersionPartSize];
  char reserved[kVersionSize];
};

ACL_API int aclsysGetCANNVersion(int package, PackageVersion* version) {
  return api(__func__, [&] {
    pointee(version) = {};
    writeVersion(version->whole, package == kDriverPackage);
    auto& parts = version->parts;
    std::sscanf(version->whole, "%9[^.].%9[^.].%9s", parts[0], parts[1], parts[2]);
  });
}

ACL_API int aclsysGetVersionStr(char* package, char* version) {
  return api(__func__, [&] { writeVersion(version, package && package == std::string("driver")); });
}

// An A2 has infinities and NaN (0) and bfloat16 (1), and does not compile just in time (2).
ACL_API int aclGetCannAttribute(int attribute, int32_t* value) {
  return api(__func__, [&] {
    require(0 <= attribute && attribute <= 2, kBadArgument, "no attribute ", attribute);
    pointee(value) = attribute != 2;
  });
}

ACL_API int aclrtSetDeviceSatMode(int mode) {
  return api(__func__, [&] {
    currentDevice();
    require(mode == 1, kUnsupported, "saturating arithmetic is not emulated");
  });
}

ACL_API int aclrtSetSysParamOpt(int option, int64_t value) {
  return api(__func__, [&] { systemOption(option) = value; });
}

ACL_API int aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return api(__func__, [&] { currentDevice(), systemOption(option) = value; });
}

ACL_API int aclrtGetSysParamOpt(int option, int64_t* value) {
  return api(__func__, [&] { pointee(value) = systemOption(option); });
}

// No task here can hang, so no timeout ever expires.
ACL_API int aclrtSetOpExecuteTimeOut(uint32_t /*seconds*/) {
  return api(__func__, [] {});
}
ACL_API int aclrtSetOpWaitTimeout(uint32_t /*seconds*/) {
  return api(__func__, [] {});
}

// CANN's own log is not kept.
ACL_API void aclAppLog(int /*level*/, const char* /*function*/, const char* /*file*/,
                       uint32_t /*line*/, const char* /*format*/, ...) {}

}  // namespace emulator
