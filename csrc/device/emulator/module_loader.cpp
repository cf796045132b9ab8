#include "device/emulator/module_loader.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include "device/emulator/launch.h"
#include "device/memory_file.h"
#include "support/check.h"
#include "support/fork.h"

namespace meshfuse::emulator {
namespace {

/// The loader takes a path that it has seen for the same library, and descriptors' numbers recur. So each
/// path spells the file's inode in steps that lead nowhere, "./" for a one and "/" for a zero, lowest bit
/// first: inode 6, at descriptor 3, is "/proc/PID/fd//././3". A count of loads would not do, since a process
/// may hold two copies of the emulator.
std::string unique_path_of(const MemoryFile& file) {
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) internal_error("a file in memory has no status");
  // Not through "self", which a debugger that follows the path would take to mean the debugger.
  std::string path = MemoryFile::folder();
  for (std::uint64_t bits = status.st_ino; bits != 0; bits /= 2) path += bits % 2 == 1 ? "./" : "/";
  return path + std::to_string(file.descriptor());
}

void unload(void* handle) {
  const ForkDelay delay;
  dlclose(handle);
}

}  // namespace

std::shared_ptr<const Module> load_object(std::string_view object) {
  const MemoryFile file("meshfuse-kernel.so", object);
  const ForkDelay delay;
  void* handle = dlopen(unique_path_of(file).c_str(), RTLD_NOW);
  if (handle == nullptr) fail("the emulator cannot load a kernel: {}", dlerror());
  const std::shared_ptr<void> library(handle, unload);
  auto* module = static_cast<Module*>(dlsym(handle, "meshfuse_module"));
  MESHFUSE_ASSERT(module != nullptr);
  module->current_thread = current_thread;
  return {library, module};
}

}  // namespace meshfuse::emulator
