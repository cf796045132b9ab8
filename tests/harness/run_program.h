#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "meshfuse/executor.h"
#include "meshfuse/passes.h"

namespace meshfuse::harness {

enum class CallKind : std::uint8_t {
  Profiled,  ///< a bound call, whose accesses the emulator counts
  OnDemand,  ///< with `ScribbledBlocks`
  Tuned,     ///< like the first, after a checked run of each launch configuration
};

struct RunSettings {
  ScalarValues set;  ///< new defaults for the dims and scalars of program text
  std::uint64_t seed = 0;
  std::string arch;    ///< of the emulator; empty is sm_90
  HostTensors inputs;  ///< those left out are random
  bool strict_communication = false;
  SizeValues sizes;  ///< of the call; those left out take their defaults
  /// Of a call that the executor binds first, so that it has a plan to reuse.
  std::optional<SizeValues> earlier_sizes;
  std::optional<std::int64_t> overlap_budget;
  bool peer_memory = false;
  struct EarlierRun {
    SizeValues sizes;
    HostTensors inputs;  ///< those left out are random
  };
  /// Calls that the executor runs first, which leave their epochs and stale data in peer memory.
  std::vector<EarlierRun> earlier_runs;
  std::optional<std::int64_t> memory_budget;
  LinkModel links;
  CallKind call = CallKind::Profiled;
  bool has_real_addends = false;  ///< see `scatter_with_addends`
  /// A program of the same inputs and outputs, for the reference evaluator to take in place of the one that
  /// runs.
  std::optional<Fusion> reference;
};

struct ProgramRun {
  std::vector<PlanDescription> ranks;  ///< with the emulator's counts
  HostTensors outputs;
  /// With the reference, between ranks that hold the same element, or between predicted and counted bytes.
  std::vector<std::string> mismatches;
  std::function<ProgramRun()> rerun_on_emulator;  ///< set only after a run on a GPU

  /// Steps of a kind such as "kernel" or "all_gather".
  int count(std::string_view kind, int rank = 0) const;
  /// Rank 0's kernels, however many of them share a launch.
  int kernels_before_batching() const;
  /// The narrowest access of the tensor in any kernel; 0 if there is none.
  int width(std::string_view tensor, int rank = 0) const;
  /// Rank 0's, with the emulator's counts. A GPU does not count, so there the emulator is asked.
  std::vector<StepDescription> counted_steps() const;
  /// Loaded plus stored by all kernels of all ranks. Throws if that is nothing, which any bound would pass.
  std::int64_t counted_bytes(std::string_view tensor) const;
  std::int64_t bytes_received(int rank) const;
};

/// The emulator, unless MESHFUSE_TEST_DEVICE is "cuda".
Device test_device(const std::string& arch = {});

/// Runs every rank in this process, and compares with the reference evaluator. A refusal is thrown.
ProgramRun run_fusion(const Fusion& fusion, const RunSettings& settings = {});

/// The same for program text. Each mismatch also fails the current test.
ProgramRun run_and_check(std::string_view program, const RunSettings& settings = {});

/// Runs one pass after the other. Returns how their outputs differ from the reference's for the whole
/// program.
std::vector<std::string> run_passes(const Fusion& whole, const ForwardAndBackward& passes,
                                    RunSettings settings = {});

/// The message of the Error that running the program throws; empty if it throws none.
std::string refusal_of(std::string_view program, const RunSettings& settings = {});

}  // namespace meshfuse::harness
