#pragma once

#include <functional>

#include "meshfuse/executor.h"
#include "options.h"

// Finding the ranks of `run` and `bench`.
namespace meshfuse::command {

/// Calls `body` for each rank that this process hosts: the one that mpirun or srun made it, else all
/// of them, on threads.
void on_each_rank(int world_size, const Options& options,
                  const std::function<void(const Communicator&)>& body);

/// Such as "emulator (sm_90), 8 ranks (in-process)".
std::string describe_ranks(const Communicator& communicator);

}  // namespace meshfuse::command
