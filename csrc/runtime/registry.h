// The kernels that this process has loaded, by the hash of their content.
//
// An executable names its kernel by that hash, never by address, so it stays valid in JAX's
// persistent cache. Libraries are never unloaded: an executable may outlive any Python object.
#pragma once

#include <string>
#include <string_view>

#include "../abi.h"

namespace jk {

// Throws std::runtime_error if the library does not load or speaks another ABI.
void load_kernel(const std::string& key, const std::string& path, const std::string& symbol);

// Null if there is none.
const jk_kernel* find_kernel(std::string_view key);

}  // namespace jk
