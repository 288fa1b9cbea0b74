#include "cann.h"

#include <dlfcn.h>
#include <glob.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <vector>

#include "errors.h"

namespace npu {
namespace {

constexpr Release kOldestRelease{8, 5};

// Never destroyed: other threads may still be working when the process exits.
struct Installation {
  std::string folder;
  acl::PackageVersion version{};
  Release release{};
  std::vector<acl::Library> operator_libraries;
  std::string load_failures;
}& installation = *new Installation;

acl::Library open_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!handle) stop(DH_FAILED, "%s cannot be loaded: %s", path.c_str(), dlerror());
  return {handle};
}

std::vector<std::string> libraries_named(const char* pattern) {
  glob_t found;
  std::vector<std::string> paths;
  if (glob((installation.folder + "/" + pattern).c_str(), 0, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return paths;
}

void check_release(acl::Library library) {
  decltype(acl::Runtime::aclsysGetCANNVersion) get = library.find("aclsysGetCANNVersion");
  auto& [folder, version, release, libraries, failures] = installation;
  if (!get || get(acl::Package::kCann, &version) != acl::kSuccess ||
      std::sscanf(version.text, "%d.%d", &release.major, &release.minor) != 2) {
    stop(DH_FAILED,
         "the CANN in %s does not tell its version, which it reads in $ASCEND_HOME_PATH/share/info",
         folder.c_str());
  }
  if (release < kOldestRelease) {
    stop(DH_FAILED, "CANN %s is older than %d.%d", version.text, kOldestRelease.major,
         kOldestRelease.minor);
  }
}

}  // namespace

acl::Symbol acl::Library::find(const char* name) const { return {dlsym(handle, name)}; }

acl::Symbol acl::Library::need(const char* name) const {
  Symbol symbol = find(name);
  if (!symbol.address)
    stop(DH_FAILED, "the CANN in %s lacks %s", installation.folder.c_str(), name);
  return symbol;
}

void load_runtime(const char* folder) {
  installation.folder = folder;
  // libascendcl.so has, or depends on, all of the runtime, but is due to be retired.
  std::string path = installation.folder + "/libascendcl.so";
  if (access(path.c_str(), F_OK) != 0) path = installation.folder + "/libacl_rt.so";
  acl::Library library = open_library(path);
  check_release(library);
  runtime = new acl::Runtime{library};
}

Release cann_release() { return installation.release; }

acl::Library open_installed_library(const char* name) {
  return open_library(installation.folder + "/" + name);
}

void load_operator_libraries() {
  if (opbase) return;
  acl::Library base = open_installed_library("libnnopbase.so");
  // CANN does not support mixing the split libraries with the single one.
  std::vector<std::string> paths = libraries_named("libopapi_*.so");
  if (paths.empty()) paths = libraries_named("libopapi.so");
  if (paths.empty()) {
    stop(DH_FAILED, "%s holds no operator library: install CANN's operator package for this chip",
         installation.folder.c_str());
  }
  installation.operator_libraries.clear();
  installation.load_failures.clear();
  // As in torch_npu, one that cannot be loaded costs only its own operators.
  for (const std::string& path : paths) {
    if (guarded([&] { installation.operator_libraries.push_back(open_library(path)); }) != DH_OK)
      installation.load_failures += std::string("; ") + message();
  }
  if (installation.operator_libraries.empty())
    stop(DH_FAILED, "no operator library can be loaded%s", load_failures());
  opbase = new acl::OperatorBase{base};
}

const char* load_failures() { return installation.load_failures.c_str(); }

void* find_operator_function(const char* name) {
  for (const acl::Library& library : installation.operator_libraries) {
    if (void* address = library.find(name).address) return address;
  }
  return nullptr;
}

}  // namespace npu

NPU_EXPORT const char* devicehub_npu_cann_version() { return npu::installation.version.text; }
