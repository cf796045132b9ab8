#include "device/emulator/footprint.h"

#include <algorithm>
#include <bit>

namespace meshfuse {
namespace {

using emulator::ByteSet;

constexpr std::uintptr_t kBytesInLine = 64;

/// The bits of those bytes of [begin, end) that lie in `line`, which must have some.
std::uint64_t bits_of_range(std::uintptr_t line, std::uintptr_t begin, std::uintptr_t end) {
  const std::uintptr_t first = std::max(begin, line * kBytesInLine);
  const std::uintptr_t count = std::min(end, (line + 1) * kBytesInLine) - first;
  return ~std::uint64_t{0} >> (kBytesInLine - count) << first % kBytesInLine;
}

void append_range(std::vector<ByteSet>& sets, const void* memory, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(memory);
  if (bytes > 0) sets.push_back(ByteSet::all_of(begin, begin + bytes));
}

}  // namespace

ByteSet ByteSet::none_of(std::uintptr_t begin, std::uintptr_t end) {
  ByteSet set(begin, end);
  set.bits_ = emulator::zeroed_pages((end / kBytesInLine - begin / kBytesInLine + 1) * sizeof(std::uint64_t));
  return set;
}

ByteSet ByteSet::of_strided(const void* first, std::int64_t element_bytes, std::span<const Axis> axes,
                            std::int64_t run) {
  std::int64_t runs = 1, lowest = 0, highest = 0;
  for (const auto& [count, stride] : axes) {
    runs *= count;
    (stride < 0 ? lowest : highest) += (count - 1) * stride;
  }
  const auto address_of = [&](std::int64_t element) {
    return reinterpret_cast<std::uintptr_t>(first) + element * element_bytes;
  };
  ByteSet set = none_of(address_of(lowest), address_of(highest + run));
  for (std::int64_t number = 0; number < runs; ++number) {
    std::int64_t element = 0, rest = number;
    for (size_t d = axes.size(); d-- > 0; rest /= axes[d].count)
      element += rest % axes[d].count * axes[d].stride;
    set.add(address_of(element), run * element_bytes);
  }
  return set;
}

void ByteSet::add(std::uintptr_t address, std::size_t bytes) {
  auto* lines = reinterpret_cast<std::uint64_t*>(bits_.get());
  const std::uintptr_t end = address + bytes;
  for (std::uintptr_t line = address / kBytesInLine; bytes > 0 && line * kBytesInLine < end; ++line)
    lines[line - begin_ / kBytesInLine] |= bits_of_range(line, address, end);
}

std::uint64_t ByteSet::members_in(std::uintptr_t line) const {
  return bits_ ? reinterpret_cast<const std::uint64_t*>(bits_.get())[line - begin_ / kBytesInLine]
               : bits_of_range(line, begin_, end_);
}

std::optional<std::uintptr_t> ByteSet::first_shared_with(const ByteSet& other) const {
  const std::uintptr_t begin = std::max(begin_, other.begin_), end = std::min(end_, other.end_);
  if (begin >= end) return std::nullopt;
  for (std::uintptr_t line = begin / kBytesInLine; line * kBytesInLine < end; ++line) {
    if (const std::uint64_t shared = members_in(line) & other.members_in(line); shared != 0)
      return line * kBytesInLine + std::countr_zero(shared);
  }
  return std::nullopt;
}

void ByteSet::for_each_run(std::uintptr_t begin, std::uintptr_t end,
                           const std::function<void(std::uintptr_t, std::size_t)>& visit) const {
  begin = std::max(begin, begin_);
  end = std::min(end, end_);
  if (begin >= end) return;
  if (!bits_) return visit(begin, end - begin);
  // The first byte from `at` on that is a member, or that is not.
  const auto find = [&](std::uintptr_t at, bool member) {
    for (; at < end; at += kBytesInLine - at % kBytesInLine) {
      const std::uint64_t bits = members_in(at / kBytesInLine);
      if (const std::uint64_t ahead = (member ? bits : ~bits) >> at % kBytesInLine; ahead != 0)
        return std::min(end, at + std::countr_zero(ahead));
    }
    return end;
  };
  for (std::uintptr_t first = find(begin, true); first < end;) {
    const std::uintptr_t past = find(first, false);
    visit(first, past - first);
    first = find(past, true);
  }
}

void Footprint::read(const void* memory, std::size_t bytes) { append_range(reads, memory, bytes); }
void Footprint::write(const void* memory, std::size_t bytes) { append_range(writes, memory, bytes); }

}  // namespace meshfuse
