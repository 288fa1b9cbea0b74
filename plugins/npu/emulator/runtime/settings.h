// What DEVICEHUB_EMULATOR asks for. It is read once, when the library loads.
#pragma once

#include <cstdint>
#include <string>

namespace emulator {

enum class Kernels { kReal, kNull, kCosted };

enum Release { kCann85 = 85, kCann90 = 90, kCann91 = 91 };

// The driver that came with CANN 8.5. Later releases run on it too.
constexpr const char* kDriverVersion = "25.5.0";

struct Settings {
  int cards = 2;
  uint64_t memory = uint64_t{32} << 30;
  Kernels kernels = Kernels::kReal;
  Release cann = kCann91;
  bool cache = true;  // CANN's cache of launch records
  std::string trace;
  bool late = false;  // streams are ordered by events alone, and not also by launch
  bool sanitize = false;
  uint64_t seed = 0;  // of the sanitizer's delays
  // A fault to inject, from aclInit on.
  std::string fail;
  // Why the variable could not be read; aclInit fails with it.
  std::string problem;

  bool computes() const { return kernels == Kernels::kReal; }
};

Settings readSettings();

// Never destroyed: clients call CANN from their own static destructors.
extern const Settings& settings;

}  // namespace emulator
