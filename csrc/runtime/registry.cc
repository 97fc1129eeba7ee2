#include "registry.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>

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

const jk_kernel* find_kernel(std::string_view key) {
  const std::shared_lock lock(registry().mutex);
  const auto found = registry().kernels.find(key);
  return found == registry().kernels.end() ? nullptr : found->second;
}

}  // namespace jk
