// Preloaded by `make versions`, so that torch_npu 2.14 can start beside PyPI's build of torch. The
// wheel aborts if CUDA has claimed one of its allocator settings. Here CUDA's claims go to a set
// that nobody reads, which leaves torch's own as it is in a CPU build.
#include <dlfcn.h>

#include <cstring>
#include <string>
#include <unordered_set>

using Keys = std::unordered_set<std::string>;

#define MUTABLE_KEYS \
  "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"

Keys& mutableKeys() asm(MUTABLE_KEYS);

Keys& mutableKeys() {
  static Keys unread;
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  if (std::strstr(caller.dli_fname, "libc10_cuda")) return unread;
  void* torchs = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), MUTABLE_KEYS);
  return reinterpret_cast<Keys& (*)()>(torchs)();
}
