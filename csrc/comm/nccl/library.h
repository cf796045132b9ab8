#pragma once

#include <nccl.h>

#include <array>
#include <string>

#include "device/cuda/shared_library.h"
#include "support/check.h"

namespace meshfuse::nccl {

/// The process's copy of NCCL, which is the framework's if it has loaded one.
struct Library {
  static constexpr const char* kAdvice =
      "Install NCCL 2.20 or later, with apt (libnccl2) or pip (nvidia-nccl-cu13)";

  // In older ones, only the thread that began a nonblocking call can abort it.
  Library() {
    ncclGetVersion(&version);
    if (version < NCCL_VERSION(2, 20, 0)) fail("{} is {}. {}", library.path(), name(), kAdvice);
  }

  static const Library& get() {
    static const Library& nccl =
        *new Library;  // never destroyed: the caller's statics may hold a communicator
    return nccl;
  }

  SharedLibrary library{std::array<std::string, 1>{"libnccl.so.2"}, kAdvice};
  int version = 0;
  MESHFUSE_IMPORT(ncclGetVersion);
  MESHFUSE_IMPORT(ncclGetErrorString);
  MESHFUSE_IMPORT(ncclGetLastError);
  MESHFUSE_IMPORT(ncclGetUniqueId);
  MESHFUSE_IMPORT(ncclCommInitRankConfig);
  MESHFUSE_IMPORT(ncclCommSplit);
  MESHFUSE_IMPORT(ncclCommGetAsyncError);
  MESHFUSE_IMPORT(ncclCommCount);
  MESHFUSE_IMPORT(ncclCommUserRank);
  MESHFUSE_IMPORT(ncclCommCuDevice);
  MESHFUSE_IMPORT(ncclCommFinalize);
  MESHFUSE_IMPORT(ncclCommDestroy);
  MESHFUSE_IMPORT(ncclCommAbort);
  MESHFUSE_IMPORT(ncclGroupStart);
  MESHFUSE_IMPORT(ncclGroupEnd);
  MESHFUSE_IMPORT(ncclAllGather);
  MESHFUSE_IMPORT(ncclReduceScatter);
  MESHFUSE_IMPORT(ncclAllReduce);
  MESHFUSE_IMPORT(ncclBroadcast);
  MESHFUSE_IMPORT(ncclSend);
  MESHFUSE_IMPORT(ncclRecv);
  /// Null before 2.28.7.
  ncclResult_t (*revoke)(ncclComm_t,
                         int) = reinterpret_cast<decltype(revoke)>(library.find("ncclCommRevoke"));

  std::string name() const {
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }
  std::string describe(ncclResult_t result) const {
    return std::string(ncclGetErrorString(result)) + ": " + ncclGetLastError(nullptr);
  }
};

}  // namespace meshfuse::nccl
