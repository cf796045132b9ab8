#pragma once

#include <string>
#include <vector>

#include "host/program.h"

namespace meshfuse::compile {

/// What a step is called, and what `Fusion::set_origin` said of the ops that it runs.
struct StepOrigins {
  std::string label;  ///< such as "step 3 (kernel step3_rows)"
  /// Each once, in the order of the ops. Views and numbers count only in a step that has nothing else.
  std::vector<std::string> all;
  /// The step's label with its most telling origin, for profilers and errors:
  /// "step 3 (kernel step3_rows) from ORIGIN and 4 more". Without origins it is the label.
  std::string title;
};

/// Without `show_origins`, it has no origins, and its title is its label.
StepOrigins origins_of_step(const host::Program& plan, host::StepId step, bool show_origins);

}  // namespace meshfuse::compile
