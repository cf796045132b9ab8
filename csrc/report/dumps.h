#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>

namespace meshfuse::report {

// clang-format off
enum class Dump : std::uint8_t {
  FusionIrOriginal, FusionIrMath, FusionIr, SegmentedFusion, SchedulerParams, Vectorization, KernelIr,
  CudaKernel, Ptx, PtxasVerbose, LaunchParam, HostIr, Communication, Repro, Help,
};
// clang-format on

/// The debugging output that one rank is asked for, and where it goes.
class Dumps {
 public:
  /// As MESHFUSE_DUMP (else NVFUSER_DUMP), MESHFUSE_DUMP_RANKS and MESHFUSE_DUMP_DIR say.
  static Dumps from_environment(int rank);

  bool wants(Dump dump) const { return wanted_[static_cast<size_t>(dump)]; }
  /// Calls `make_text` only if the dump is wanted.
  template <typename MakeText>
  void write(Dump dump, const MakeText& make_text) const {
    if (wants(dump)) write_text(dump, make_text());
  }

 private:
  void write_text(Dump dump, std::string_view text) const;

  std::bitset<static_cast<size_t>(Dump::Help) + 1> wanted_;
  int rank_ = 0;
  std::string folder_;
};

}  // namespace meshfuse::report
