#include "host/passes.h"

namespace meshfuse::host {

Program plan_memory(Program program) {
  for (StepId id = 0; id < std::ssize(program.steps); ++id) {
    for (const std::vector<Region>* regions : {&program.steps[id].reads, &program.steps[id].writes}) {
      for (const Region& region : *regions) {
        dataflow::PlanBuffer& buffer = program.memory.buffers()[region.buffer];
        if (buffer.last_use < 0) buffer.first_use = id;
        buffer.last_use = id;
      }
    }
  }
  return program;
}

}  // namespace meshfuse::host
