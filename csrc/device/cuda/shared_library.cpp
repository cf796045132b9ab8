#include "device/cuda/shared_library.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include "support/check.h"
#include "support/environment.h"

namespace meshfuse {
namespace {

std::optional<std::string> ask_loader(std::span<const std::string> sonames, int flags) {
  for (const std::string& soname : sonames) {
    const link_map* map = nullptr;
    void* handle = dlopen(soname.c_str(), RTLD_LAZY | flags);
    if (handle != nullptr && dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0)
      return map->l_name;
  }
  return std::nullopt;
}

std::vector<std::string> library_folders() {
  std::vector<std::string> folders = search_path("LD_LIBRARY_PATH");
  if (const std::string home = environment("CUDA_HOME"); !home.empty()) {
    folders.insert(folders.end(), {home + "/lib64", home + "/lib"});
  }
  folders.insert(folders.end(), {MESHFUSE_CUDA_LIBRARY_DIR, "/usr/local/cuda/lib64"});
  return folders;
}

}  // namespace

std::optional<std::string> SharedLibrary::locate(std::span<const std::string> sonames) {
  if (auto loaded = ask_loader(sonames, RTLD_NOLOAD)) return loaded;
  for (const std::string& folder : library_folders()) {
    for (const std::string& soname : sonames) {
      std::string path = fmt::format("{}/{}", folder, soname);
      if (access(path.c_str(), R_OK) == 0) return path;
    }
  }
  return ask_loader(sonames, 0);
}

SharedLibrary::SharedLibrary(std::span<const std::string> sonames, std::string advice)
    : path_(locate(sonames).value_or("")), advice_(std::move(advice)) {
  if (path_.empty()) fail("cannot find {}. {}, or add its folder to LD_LIBRARY_PATH", sonames[0], advice_);
  handle_ = dlopen(path_.c_str(), RTLD_LAZY);
  if (handle_ == nullptr) fail("cannot load {}. {}", dlerror(), advice_);
}

void* SharedLibrary::find(const char* name) const { return dlsym(handle_, name); }

void* SharedLibrary::require(const char* name) const {
  void* symbol = find(name);
  if (symbol == nullptr) fail("{} is too old: it has no {}. {}", path_, name, advice_);
  return symbol;
}

}  // namespace meshfuse
