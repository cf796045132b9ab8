#pragma once

#include "meshfuse/executor.h"

namespace meshfuse::harness {

/// Like `Executor::scatter`, which gives a partial input whole to one rank and zeros to the others. Here each
/// rank has a share of it, so a sum that is skipped or taken twice shows on any rank.
///
/// Only whole numbers, infinities and NaN are shared out. The magnitudes of an element's addends add up to at
/// most its own or 4, so a sum that is exact for elements up to 4 stays exact in any order.
DeviceTensors scatter_with_addends(const Executor& executor, const HostTensors& inputs,
                                   const SizeValues& sizes);

}  // namespace meshfuse::harness
