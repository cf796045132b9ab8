#include "device/memory_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "support/check.h"

namespace meshfuse {

MemoryFile::MemoryFile(const char* name, std::string_view bytes)
    : descriptor_(memfd_create(name, MFD_CLOEXEC)) {
  if (descriptor_ < 0) fail("cannot create {} in memory: {}", name, std::generic_category().message(errno));
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(descriptor_, &bytes[done], bytes.size() - done, static_cast<off_t>(done));
    if (count < 0) {
      const int reason = errno;
      close(descriptor_);
      fail("cannot write {} in memory: {}", name, std::generic_category().message(reason));
    }
    done += count;
  }
}

MemoryFile::~MemoryFile() { close(descriptor_); }

std::string MemoryFile::contents() const {
  std::string bytes;
  std::array<char, 16384> block{};
  while (const ssize_t count = pread(descriptor_, block.data(), block.size(), std::ssize(bytes))) {
    if (count < 0) fail("cannot read a file in memory: {}", std::generic_category().message(errno));
    bytes.append(block.data(), count);
  }
  return bytes;
}

std::string MemoryFile::folder() {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::canonical("/proc/self/fd", error);
  if (error) fail("the emulator reaches its files through /proc/self/fd: {}", error.message());
  return folder.string() + "/";
}

}  // namespace meshfuse
