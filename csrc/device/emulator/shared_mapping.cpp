#include "device/emulator/shared_mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include "support/check.h"

namespace meshfuse::emulator {
namespace {

std::string reason_from_system() { return std::generic_category().message(errno); }

std::string path_in(const std::string& handle) { return handle.substr(0, handle.find(' ')); }

/// Null if it fails.
Pages map_whole_file(int descriptor) {
  const off_t bytes = lseek(descriptor, 0, SEEK_END);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, descriptor, 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, bytes, MADV_DONTDUMP);  // a core dump would touch every page
  return {static_cast<std::byte*>(pages), Unmap{static_cast<std::size_t>(bytes)}};
}

}  // namespace

SharedMapping SharedMapping::create(std::size_t bytes) {
  // On another machine, or after this process has ended, the same path may lead to some other file.
  std::random_device random;
  const std::string name = fmt::format("meshfuse-arena-{:08x}{:08x}", random(), random());
  SharedMapping mapping;
  mapping.file_ = std::make_unique<MemoryFile>(name.c_str());
  const int descriptor = mapping.file_->descriptor();
  mapping.handle_ = fmt::format("{}{} {}", MemoryFile::folder(), descriptor, name);
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) == 0) mapping.pages_ = map_whole_file(descriptor);
  if (!mapping.pages_) fail("the emulator cannot map {} bytes to share: {}", bytes, reason_from_system());
  return mapping;
}

SharedMapping SharedMapping::open(const std::string& handle) {
  SharedMapping mapping;
  mapping.handle_ = handle;
  if (!mapping.has_owner()) fail("it is gone, or belongs to another machine, container or user");
  const int descriptor = ::open(path_in(handle).c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) fail("{}: {}", path_in(handle), reason_from_system());
  mapping.pages_ = map_whole_file(descriptor);
  const std::string reason = reason_from_system();
  close(descriptor);
  if (!mapping.pages_) fail("{}: {}", path_in(handle), reason);
  return mapping;
}

bool SharedMapping::has_owner() const {
  std::error_code error;
  const std::string file = std::filesystem::read_symlink(path_in(handle_), error).string();
  return file == fmt::format("/memfd:{} (deleted)", handle_.substr(handle_.find(' ') + 1));
}

}  // namespace meshfuse::emulator
