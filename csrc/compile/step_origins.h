#pragma once

#include <string>
#include <vector>

#include "host/program.h"

namespace meshfuse::compile {

/// What `Fusion::set_origin` said of the ops that a step runs.
struct StepOrigins {
  /// Each once, in the order of the ops. Views and numbers count only in a step that has nothing else.
  std::vector<std::string> all;
  /// The step's label with its most telling origin, for profilers and errors:
  /// "step 3 (kernel step3_rows) from ORIGIN and 4 more". Without origins it is the label.
  std::string title;
};

StepOrigins origins_of_step(const host::Program& plan, host::StepId step);

}  // namespace meshfuse::compile
