#include "device/emulator/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "device/memory_file.h"
#include "support/check.h"
#include "support/fork.h"

namespace meshfuse::emulator {
namespace {

constexpr std::size_t kPoisonFileBytes = std::size_t{8} << 20;
// Mapping and unmapping would take longer than a small kernel runs.
constexpr std::size_t kMostHeapBytes = 16384;

[[noreturn]] void refuse_pages(std::size_t bytes) {
  fail("the emulator is out of memory: cannot allocate {} bytes ({})", bytes,
       std::generic_category().message(errno));
}

Pages map_anonymous(std::size_t bytes, int flags) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (pages == MAP_FAILED) refuse_pages(bytes);
  return {static_cast<std::byte*>(pages), Unmap{bytes}};
}

Pages zeroed(std::size_t bytes, int flags) {
  if (bytes > kMostHeapBytes) return map_anonymous(bytes, flags);
  void* block = std::calloc(std::max<std::size_t>(bytes, 1), 1);
  if (block == nullptr) refuse_pages(bytes);
  return {static_cast<std::byte*>(block), Unmap{}};
}

}  // namespace

void Unmap::operator()(std::byte* pages) const {
  if (bytes == 0) return std::free(pages);
  munmap(pages, bytes);
}

Pages zeroed_pages(std::size_t bytes) { return zeroed(bytes, MAP_NORESERVE); }

Pages resident_zeroed_pages(std::size_t bytes) { return zeroed(bytes, MAP_POPULATE); }

// Copy-on-write views of one small file, side by side.
Pages poisoned_pages(std::size_t bytes) {
  const ForkDelay delay;
  // Never destroyed: the caller's statics may still allocate.
  static const MemoryFile& file =
      *new MemoryFile("meshfuse-poison", std::string(kPoisonFileBytes, static_cast<char>(kPoison)));
  Pages pages = map_anonymous(bytes, 0);  // which the system refuses if it could never be backed
  for (std::size_t offset = 0; offset < bytes; offset += kPoisonFileBytes) {
    if (mmap(pages.get() + offset, std::min(kPoisonFileBytes, bytes - offset), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED, file.descriptor(), 0) == MAP_FAILED) {
      refuse_pages(bytes);
    }
  }
  return pages;
}

}  // namespace meshfuse::emulator
