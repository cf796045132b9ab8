#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace meshfuse {

/// A wait that ended before its peer had signalled.
struct MissedDeadline {
  int member = 0;             ///< the position in the group of the rank that was awaited
  int step = 0;               ///< of the kernel that waited
  bool has_given_up = false;  ///< that member was not late, but has abandoned its arena
  bool has_ended = false;     ///< and without a word, as a killed process does. Only the emulator can tell.
};

/// One rank's memory that the other ranks of a group can reach, laid out as support/peer_layout.h says. It is
/// made outside any stream, and its flags and epochs are ready when `create_peer_arena` returns, which is
/// before any peer can know of it.
class PeerArena {
 public:
  struct Member {
    int rank = 0;        ///< in the world, for errors
    std::string handle;  ///< of its arena
  };

  virtual ~PeerArena() = default;

  /// Bytes by which another rank of this machine finds the arena, from this process or another.
  virtual std::string handle() const = 0;
  /// Maps the arenas of all members, this one being at `position`. Throws an Error that says why it cannot.
  /// No wait of a kernel lasts longer than `deadline`.
  virtual void connect(std::span<const Member> members, int position, std::chrono::nanoseconds deadline) = 0;

  /// The value of a kernel's `Peers` parameter.
  virtual std::uint64_t kernel_argument() const = 0;
  /// A member's arena as this rank's copies address it.
  virtual std::byte* memory_of(int member) const = 0;

  /// The first wait that has failed, after which no kernel waits on this arena again. It costs one load, and
  /// does not synchronize.
  virtual std::optional<MissedDeadline> failure() const = 0;
  /// Ends the waits of all members, now and later. Any thread may call it.
  virtual void abandon() noexcept = 0;
  /// Says that this rank's work on the arenas has ended, and that it will start no more. Without that, a
  /// GPU's arenas stay mapped and are never used again.
  virtual void disconnect() noexcept {}
};

}  // namespace meshfuse
