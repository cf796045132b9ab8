#pragma once

#include <elf.h>

#include <algorithm>
#include <cstring>

namespace stand_in {

/// The stand-in for NVRTC puts this, the source and a zero byte behind each cubin, so that the stand-in
/// driver can run the kernel on the emulator.
inline constexpr const char* kSourceMark = "stand-in source:";

/// The driver is not told a cubin's size. Its last part is one of its two tables of headers.
inline std::size_t cubin_bytes(const void* cubin) {
  Elf64_Ehdr header{};
  std::memcpy(&header, cubin, sizeof header);
  return std::max(header.e_phoff + std::size_t{header.e_phnum} * header.e_phentsize,
                  header.e_shoff + std::size_t{header.e_shnum} * header.e_shentsize);
}

}  // namespace stand_in
