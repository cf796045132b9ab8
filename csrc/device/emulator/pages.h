#pragma once

#include <cstddef>
#include <memory>

// Memory that costs nothing until it is touched.
namespace meshfuse::emulator {

struct Unmap {
  std::size_t bytes = 0;  ///< 0 for a small block, which is from the heap
  void operator()(std::byte* pages) const;
};
using Pages = std::unique_ptr<std::byte, Unmap>;

/// Repeated, this byte is a NaN of every float type, and an index that is out of range.
inline constexpr int kPoison = 0xff;

/// A small block is aligned only as `malloc`'s are.
Pages zeroed_pages(std::size_t bytes);
Pages poisoned_pages(std::size_t bytes);
/// Paid for at once, which is cheaper where all of it will be touched.
Pages resident_zeroed_pages(std::size_t bytes);

}  // namespace meshfuse::emulator
