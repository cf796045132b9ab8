#include "lower/passes.h"

namespace meshfuse::lower {

Kernel legalize(Kernel kernel) {
  kernel = legalize_narrow_floats(std::move(kernel));
  kernel = remove_dead_code(std::move(kernel));
  kernel = merge_shared_storage(std::move(kernel));
  return place_barriers(std::move(kernel));
}

LoweredKernel lower_kernel(const schedule::SchedulingContext& context,
                           const schedule::KernelSchedule& schedule) {
  auto [kernel, widths] = lower_stages(context, schedule);
  kernel = legalize(std::move(kernel));
  verify(kernel, context.target, context.guards);
  kernel = bind_sizes(std::move(kernel), context.guards);
  kernel = hoist_indices(std::move(kernel));
  return {std::move(kernel), std::move(widths)};
}

}  // namespace meshfuse::lower
