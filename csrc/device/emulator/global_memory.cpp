#include "device/emulator/global_memory.h"

#include "support/check.h"

namespace meshfuse::emulator {

GlobalMemory::GlobalMemory(const ParameterBounds& bounds, bool writable, int max_vector_bytes)
    : bounds_(bounds), writable_(writable), max_vector_bytes_(max_vector_bytes) {
  if (bounds.must_write < 0) return;
  bitmap_ = zeroed_pages(((bounds.end - bounds.begin) / 64 + 2) * sizeof(std::uint64_t));
  stored_bits_ = reinterpret_cast<std::uint64_t*>(bitmap_.get());
}

std::string GlobalMemory::describe(Problem problem, std::uintptr_t address, int bytes) const {
  switch (problem) {
    case Problem::TooWide:
      return fmt::format("is wider than the {} bytes that this architecture allows", max_vector_bytes_);
    case Problem::OutOfBounds:
      return fmt::format("is out of bounds: the tensor spans bytes [{}, {})", bounds_.begin, bounds_.end);
    case Problem::Misaligned:
      return fmt::format("is misaligned: its address is {} past a multiple of {}", address % bytes, bytes);
    case Problem::ReadOnly: return "changes a read-only parameter";
    case Problem::StoredTwice: return "writes an element twice";
    case Problem::None: break;
  }
  internal_error("no problem to describe");
}

std::optional<std::string> GlobalMemory::shortfall() const {
  if (bounds_.must_write < 0 || stored_ == bounds_.must_write) return std::nullopt;
  return fmt::format(
      "{}: {} bytes were stored, and it has {}",
      stored_ < bounds_.must_write ? "is left partly unwritten" : "is written between its elements", stored_,
      bounds_.must_write);
}

}  // namespace meshfuse::emulator
