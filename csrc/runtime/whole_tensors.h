#pragma once

#include "runtime/rank_runtime.h"

// Executor::scatter and Executor::gather.
namespace meshfuse {

DeviceTensors scatter_inputs(const RankRuntime& runtime, const HostTensors& inputs, const SizeValues& sizes);
Executor::Gathered gather_outputs(const RankRuntime& runtime, const DeviceTensors& outputs,
                                  const SizeValues& sizes, Stream stream);

}  // namespace meshfuse
