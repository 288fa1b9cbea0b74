#include "runtime/settings.h"

#include <charconv>
#include <cstdlib>
#include <sstream>

#include "runtime/api.h"

namespace emulator {
namespace {

uint64_t number(const std::string& value, uint64_t least, uint64_t most) {
  uint64_t result = 0;
  const char* end = value.data() + value.size();
  auto [stop, error] = std::from_chars(value.data(), end, result);
  require(error == std::errc() && stop == end && least <= result && result <= most, kBadArgument,
          "expected a whole number from ", least, " to ", most);
  return result;
}

template <class T>
T choice(const std::string& value, std::initializer_list<std::pair<const char*, T>> choices) {
  std::string names;
  for (const auto& [name, meaning] : choices) {
    if (value == name) return meaning;
    names += text(" ", name);
  }
  fail(kBadArgument, "expected one of", names);
}

// A comma ends a setting, so one inside a path is written twice.
bool nextSetting(std::istream& stream, std::string& setting) {
  if (!std::getline(stream, setting, ',')) return false;
  for (std::string rest; stream.peek() == ','; setting += "," + rest) {
    stream.get();
    rest.clear();
    std::getline(stream, rest, ',');
  }
  return true;
}

void apply(Settings& result, const std::string& name, const std::string& value) {
  if (name == "cards") {
    result.cards = number(value, 0, 16);
  } else if (name == "memory") {
    result.memory = number(value, 1, uint64_t{1} << 46);
  } else if (name == "kernels") {
    result.kernels = choice<Kernels>(
        value, {{"real", Kernels::kReal}, {"null", Kernels::kNull}, {"costed", Kernels::kCosted}});
  } else if (name == "cann") {
    result.cann = choice<Release>(value, {{"8.5", kCann85}, {"9.0", kCann90}, {"9.1", kCann91}});
  } else if (name == "cache") {
    result.cache = choice<bool>(value, {{"on", true}, {"off", false}});
  } else if (name == "trace") {
    result.trace = value;
  } else if (name == "order") {
    result.late = choice<bool>(value, {{"launch", false}, {"late", true}});
  } else if (name == "sanitize") {
    result.sanitize = number(value, 0, 1);
  } else if (name == "seed") {
    result.seed = number(value, 0, UINT32_MAX);
  } else if (name == "fail") {
    result.fail = value;
  } else {
    fail(kBadArgument, "there is no such setting");
  }
}

}  // namespace

Settings readSettings() {
  Settings result;
  const char* variable = std::getenv("DEVICEHUB_EMULATOR");
  std::istringstream stream(variable ? variable : "");
  for (std::string setting; nextSetting(stream, setting);) {
    if (setting.empty()) continue;
    const size_t equals = setting.find('=');
    try {
      apply(result, setting.substr(0, equals),
            equals == std::string::npos ? "" : setting.substr(equals + 1));
    } catch (const Error& error) {
      result.problem = text("DEVICEHUB_EMULATOR has '", setting, "': ", error.what());
    }
  }
  return result;
}

const Settings& settings = *new Settings(readSettings());

}  // namespace emulator
