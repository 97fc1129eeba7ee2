#include "registry.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <system_error>

namespace jk {
namespace {

struct Registry {
  std::shared_mutex mutex;
  std::map<std::string, const jk_kernel*, std::less<>> kernels;
};

// Never destroyed: pool threads may still run kernels while the process exits.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

// dlopen takes a path that it has seen for the same library, and descriptors are reused. So each
// call spells a new number into the path, with "./" for a 1 and "/" for a 0.
std::string unseen_path(int descriptor) {
  static std::atomic<uint64_t> calls{0};
  std::string path = "/proc/self/fd/";
  for (uint64_t n = ++calls; n; n >>= 1) path += n & 1 ? "./" : "/";
  return path + std::to_string(descriptor);
}

}  // namespace

void load_kernel(const std::string& key, const std::string& path, const std::string& symbol) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  const auto* kernel = static_cast<const jk_kernel*>(dlsym(library, symbol.c_str()));
  if (!kernel || kernel->abi_version != JK_ABI_VERSION) {
    throw std::runtime_error(path + " is not a kernel for this version of jaxkern");
  }
  const std::unique_lock lock(registry().mutex);
  registry().kernels.emplace(key, kernel);
}

void load_copy(const std::string& key, std::string_view library, const std::string& symbol) {
  const std::unique_ptr<FILE, int (*)(FILE*)> copy(
      fdopen(memfd_create(symbol.c_str(), MFD_CLOEXEC), "w"), fclose);
  if (!copy || !fwrite(library.data(), library.size(), 1, copy.get()) || fflush(copy.get())) {
    throw std::system_error(errno, std::generic_category(), "no copy of it can be made");
  }
  load_kernel(key, unseen_path(fileno(copy.get())), symbol);
}

const jk_kernel* find_kernel(std::string_view key) {
  const std::shared_lock lock(registry().mutex);
  const auto found = registry().kernels.find(key);
  return found == registry().kernels.end() ? nullptr : found->second;
}

}  // namespace jk
