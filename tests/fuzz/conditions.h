#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "fuzz/generator.h"
#include "harness/run_program.h"

// A random program says in comments how it is to be planned and run, so that one file replays a fault.
//
//   # arch: sm_80        the target
//   # calls: 2           adds a call with smaller sizes
//   # order: 7           seeds the order in which the emulator runs ready steps
//   # budget: 0          the overlap budget
//   # memory: 0          the memory budget
//   # links: {...}       the machine that the model of time assumes
//   # disable: tiles     as MESHFUSE_DISABLE
//   # peers: two_shots   asks for peer memory, and forces what it lists
//   # passes: apart      also runs the forward and backward passes in turn
//   # call: on_demand    takes its memory block by block; `tuned` tries every launch configuration
namespace meshfuse::fuzz {

struct Conditions {
  harness::RunSettings run;
  std::string order, disabled, forced;  ///< the values of their environment variables
  bool calls_twice = false;
  bool passes_apart = false;
};

Conditions conditions_of(const std::string& text);

/// All those lines but the two about gradients. Their draws are apart from those of the seed's statements.
std::string random_conditions(std::uint64_t seed, Scale scale);

}  // namespace meshfuse::fuzz
