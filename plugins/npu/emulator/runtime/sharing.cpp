// Device memory that other processes map. An exported allocation keeps its address, and its pages
// become those of an anonymous file, which importers open through /proc.
#include "runtime/sharing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>

#include "runtime/memory.h"
#include "runtime/sanitizer.h"

namespace emulator {
namespace {

constexpr size_t kKeyBytes = 65, kMostImporters = 256;
constexpr uint64_t kAnyProcess = 1, kEnablePeerAccess = 1;

// It follows the pages in the file.
struct Terms {
  int card;  // among all, visible or not
  size_t offset, bytes;
  bool any_process;
  size_t importer_count = 0;
  int32_t importers[kMostImporters];
};

struct Mapping {
  char* pages;
  size_t bytes;
  void* address;  // as the client knows it
  int file;       // -1 in an importer
  Terms terms;
};

auto& mappings = *new std::map<std::string, Mapping>;

char* mapPages(void* at, size_t bytes, int file) {
  const int flags = (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (at ? MAP_FIXED : 0);
  void* pages = mmap(at, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  require(pages != MAP_FAILED, kOutOfMemory, "the host cannot map ", bytes, " bytes");
  return static_cast<char*>(pages);
}

void publish(const Mapping& mapping) {
  require(pwrite(mapping.file, &mapping.terms, sizeof(Terms), mapping.bytes) == sizeof(Terms),
          kInternal, "the host cannot share memory: ", std::strerror(errno));
}

auto findMapping(const char* key) {
  require(key, kBadArgument, "the key is null");
  const auto found = mappings.find(key);
  require(found != mappings.end(), kBadArgument, "this process has not exported or imported ", key);
  return found;
}

// The exporter may have given the number to another file, so the name is checked too.
int openExport(const char* key) {
  int process = 0, number = 0, name = 0;
  std::sscanf(key, "%d-%d-%n", &process, &number, &name);
  const std::string path = text("/proc/", process, "/fd/", number);
  char target[128]{};
  const bool exists = name && readlink(path.c_str(), target, sizeof target - 1) > 0 &&
                      target == text("/memfd:", key + name, " (deleted)");
  const int file = exists ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  require(file >= 0, kBadArgument, "no live process has exported ", key);
  return file;
}

// CANN wants the importers to close first. One that has not finds poison from now on.
void endExport(const Mapping& mapping) {
  char* shared = mapPages(nullptr, mapping.bytes, mapping.file);
  std::memcpy(mapPages(mapping.pages, mapping.bytes, -1), shared, mapping.bytes);
  std::memset(shared, kPoison, mapping.bytes);
  munmap(shared, mapping.bytes);
  close(mapping.file);
  setExported(mapping.address, false);
}

}  // namespace

bool sharesMemory() { return !mappings.empty(); }

ACL_API int aclrtIpcMemGetExportKey(void* address, size_t bytes, char* key, size_t length,
                                    uint64_t flags) {
  const char* call = __func__;
  return api(call, [&] {
    require(address && key && bytes > 0, kBadArgument, "an argument is null or 0");
    require(length >= kKeyBytes, kBadArgument, "a key takes ", kKeyBytes, " bytes");
    require(flags <= kAnyProcess, kBadArgument, "there are no flags ", flags);
    const auto lock = lockRuntime();
    const int card = currentDevice().id;
    require(ownerOf(call, address, bytes) == card, kBadArgument, address, " is not memory of card ",
            card);
    const std::span<char> pages = setExported(address, true);
    const std::string name = text("card", std::random_device()());
    const int file = memfd_create(name.c_str(), MFD_CLOEXEC);
    const size_t offset = untagged(address) - pages.data();
    const Mapping mapping{pages.data(), pages.size(), address, file,
                          Terms{physicalId(card), offset, bytes, flags == kAnyProcess}};
    try {
      publish(mapping);
      char* shared = mapPages(nullptr, pages.size(), file);
      std::ranges::copy(pages, shared);
      munmap(shared, pages.size());
      mapPages(pages.data(), pages.size(), file);
    } catch (const Error&) {
      close(file);
      setExported(address, false);
      throw;
    }
    std::snprintf(key, kKeyBytes, "%d-%d-%s", getpid(), file, name.c_str());
    mappings[key] = mapping;
  });
}

ACL_API int aclrtIpcMemSetImportPid(const char* key, int32_t* processes, size_t count) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Mapping& mapping = findMapping(key)->second;
    Terms& terms = mapping.terms;
    require(mapping.file >= 0, kBadArgument, "only the exporter can name importers");
    require(processes && count > 0, kBadArgument, "the list of processes is empty");
    require(count <= kMostImporters - terms.importer_count, kUnsupported, "more than ",
            kMostImporters, " importers are not emulated");
    std::copy_n(processes, count, terms.importers + terms.importer_count);
    terms.importer_count += count;
    publish(mapping);
  });
}

ACL_API int aclrtDeviceGetBareTgid(int32_t* process) {
  return api(__func__, [&] { pointee(process) = getpid(); });
}

ACL_API int aclrtIpcMemImportByKey(void** address, const char* key, uint64_t flags) {
  return api(__func__, [&] {
    require(address && key, kBadArgument, "an argument is null");
    require(flags <= kEnablePeerAccess, kBadArgument, "there are no flags ", flags);
    const auto lock = lockRuntime();
    const int card = currentDevice().id;
    require(!mappings.contains(key), kBadArgument, "this process already has the memory of ", key);
    const int file = openExport(key);
    const std::unique_ptr<const int, void (*)(const int*)> closing(
        &file, [](const int* open) { close(*open); });
    Terms terms{};
    const size_t bytes = lseek(file, -static_cast<off_t>(sizeof terms), SEEK_END);
    require(read(file, &terms, sizeof terms) == sizeof terms, kInternal, "the export is damaged");
    const int32_t* end = terms.importers + terms.importer_count;
    require(terms.any_process || std::find(std::cbegin(terms.importers), end, getpid()) != end,
            kBadArgument, "the exporter has not named this process in aclrtIpcMemSetImportPid");
    require(terms.card == physicalId(card) || flags == kEnablePeerAccess ||
                hasPeer(currentDevice(), terms.card),
            kBadArgument, "the memory is on another card, and peer access is not enabled");
    char* pages = mapPages(nullptr, bytes, file);
    *address = addImport(pages + terms.offset, terms.bytes, card);
    mappings[key] = {pages, bytes, *address, -1, terms};
  });
}

// Waits for no stream, as aclrtFree does not.
ACL_API int aclrtIpcMemClose(const char* key) {
  const char* call = __func__;
  return api(call, [&] {
    const auto lock = lockRuntime();
    currentDevice();
    const auto found = findMapping(key);
    const Mapping& mapping = found->second;
    if (mapping.file >= 0) {
      endExport(mapping);
    } else {
      sanitizeOnHost(call, {{mapping.address, mapping.terms.bytes, true}});
      forget(mapping.address);
      munmap(mapping.pages, mapping.bytes);
    }
    mappings.erase(found);
  });
}

}  // namespace emulator
