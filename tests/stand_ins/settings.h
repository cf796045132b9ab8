#pragma once

#include <cstdlib>
#include <string>

namespace stand_in {

/// Whether MESHFUSE_STAND_IN, a list with commas, has `word`:
///   noop            launches do nothing
///   blank_cubins    NVRTC compiles nothing, and a cubin holds only its source
///   old             NCCL says that it is 2.18, and NVRTC that it is 12.8
///   old_cudnn       cuDNN says that it is 9.1
///   bad_row_scales  cuBLASLt gives every row and column the first one's scale
///   direct_nccl     as in NCCL before 2.24, ranks of one process store into one another's buffers
///   one_gpu         there is one GPU, not 64
///   sm_100          the GPUs are sm_100, not sm_90
///   full            cuMemAlloc finds no memory
///   no_peer_access  no GPU can reach another's memory
///   no_ipc          memory has no IPC handles
///   lost_flags      a kernel's signals to its peers never arrive
inline bool is_set(const std::string& word) {
  const char* words = std::getenv("MESHFUSE_STAND_IN");
  return words != nullptr && ("," + std::string(words) + ",").find("," + word + ",") != std::string::npos;
}

}  // namespace stand_in
