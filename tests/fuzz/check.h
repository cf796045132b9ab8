#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "meshfuse/fusion.h"

// A program carries all that its check needs: its conditions (conditions.h), and in the initial of each name
// what the tensor holds:
//   x  an input of small whole numbers, whose sums are exact     s  the same, with some NaN and infinities
//   r  an output that is compared within the reference's leeway; all others must be equal
// Other inputs, such as indices, are as `random_inputs` makes them.
namespace meshfuse::fuzz {

/// What to do after planning every rank.
struct Checks {
  bool emulate = false;  ///< run it, and compare with the reference evaluator and with a run on one stream
  bool nvrtc = false;    ///< compile every rank's kernels
};

/// In `Verdict::reached`: the program was refused at a limit that the manual states.
inline constexpr const char* kPastALimit = "a reshard past its limit";

struct Verdict {
  enum class Kind : std::uint8_t {
    Passed,
    Unvectorized,  ///< it passed without its `vectorize`, whose refusal the generator cannot foresee
    Fault,
  };
  Kind kind = Kind::Passed;
  std::string message;
  std::set<std::string> reached;  ///< what its plans use, such as "two streams" or "scheduler rows"

  /// The start of the message without names and numbers. Faults with one cause mostly share it.
  std::string signature() const;
};

/// The sizes of a second call: as many dims below their defaults as the program allows.
SizeValues smaller_sizes(const Fusion& fusion);

/// Runs in a child process, so that a crash or a hang is a verdict too.
Verdict check_program(const std::string& text, const Checks& checks);

}  // namespace meshfuse::fuzz
