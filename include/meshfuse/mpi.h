#pragma once

#include <mpi.h>

#include <span>

#include "meshfuse/communicator.h"
#include "meshfuse/export.h"

// In the link target meshfuse::mpi. The caller initializes and finalizes MPI. After an error, exit
// without MPI_Finalize, which would wait for the rank that is lost.
namespace meshfuse::mpi {

/// Every rank of `world` calls this; meshfuse works on a duplicate of it. Tensors on the emulator
/// cross by MPI, and those on GPUs by NCCL.
MESHFUSE_API Communicator connect(MPI_Comm world, const ConnectOptions& options = {});

/// Likewise with one communicator for each mesh axis, outermost first. Ranks are numbered in
/// row-major order of their positions in those.
MESHFUSE_API Communicator connect_axes(std::span<const MPI_Comm> axes, const ConnectOptions& options = {});

}  // namespace meshfuse::mpi
