#pragma once

#include <cstdint>
#include <string>

namespace meshfuse::fuzz {

enum class Scale : std::uint8_t {
  Emulated,    ///< mostly small, and now and then just large enough for each scheduler's other modes
  Large,       ///< always that large, and slower
  Planned,     ///< up to billions of elements, so never to be run
  Reductions,  ///< several of one tensor, over different dims
  Layers,      ///< small layers of a parallel model, whose collectives can be grouped and hidden
  Peers,       ///< row code between random shardings of one mesh, with peer memory
  Gradients,   ///< a chain of ops or of layers, and its derivative
};

/// One of those that can be run, and in two seeds of three the cheapest.
Scale mixed_scale(std::uint64_t seed);

/// The text of a valid program, in the conventions of check.h and conditions.h. A seed always gives the same
/// one.
std::string generate_program(std::uint64_t seed, Scale scale);

}  // namespace meshfuse::fuzz
