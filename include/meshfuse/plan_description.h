#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "meshfuse/dtype.h"
#include "meshfuse/link_model.h"
#include "meshfuse/size.h"

namespace meshfuse {

/// The vectorization helper's verdict on one access in a kernel's main body.
struct AccessDescription {
  bool is_store = false;
  std::int64_t projected_extent = 1;  ///< consecutive loop elements that are adjacent in memory
  int width = 1;                      ///< elements moved at once
  int limit = 1;                      ///< the widest that the target allows
  std::string reason;                 ///< why, and what would lift it
};

/// A tensor in global memory that a step reads or writes.
struct TensorUse {
  std::string name;
  bool written = false;
  std::int64_t local_bytes = 0;  ///< of this rank's piece
  std::vector<AccessDescription> accesses;
  int vector_width = 1;                       ///< the narrowest of the accesses that follow the main loop
  std::optional<std::int64_t> counted_bytes;  ///< loaded plus stored, as the emulator counted them
  std::int64_t bytes_moved = 0;               ///< loaded plus stored, as predicted
};

/// One of the reshards that a launch of the communication library carries.
struct CollectivePart {
  int tensor = 0;  ///< its result, as a position in PlanDescription::tensors
  std::int64_t bytes_received = 0;
};

struct StepDescription {
  int id = 0;
  std::string kind;           ///< "kernel", "matmul", "attention", or a communication such as "all_gather"
  std::string label;          ///< as in profiler ranges and errors: "step 3 (all_gather of y)"
  std::vector<int> computes;  ///< positions in PlanDescription::tensors
  std::vector<TensorUse> tensors;
  double estimated_seconds = 0;            ///< if it ran alone
  std::optional<double> measured_seconds;  ///< by the device's clock

  // Of a kernel.
  std::string kernel_name, scheduler;
  std::array<std::int64_t, 3> grid{};
  std::array<int, 3> block{};
  int shared_bytes = 0;
  std::optional<double> coalescing;  ///< counted by the emulator, like the next
  std::optional<std::int64_t> bank_conflicts;

  // Of a communication.
  std::optional<std::int64_t> bytes_received;

  int stream = 0;                ///< 0 is the caller's
  std::vector<int> after;        ///< the ids of the steps on other streams that it waits for
  std::int64_t bytes_moved = 0;  ///< the sum over `tensors`
  double flops = 0;              ///< of matrix products; other arithmetic is not counted
  /// Of a kernel: the share of its accesses to memory that the verifier proves in bounds, at these sizes.
  std::optional<double> accesses_proved;
  std::optional<double> measured_start;  ///< in seconds from the start of the call, by the device's clock

  /// In seconds from the start of the call. Compute takes longer than its estimate beside a collective.
  double predicted_start = 0, predicted_end = 0;
  // Of a communication.
  std::vector<CollectivePart> parts;
  double exposed_seconds = 0;  ///< predicted: how long it runs with no compute beside it
  std::string exposed_reason;  ///< why, in plain words; empty if it is all hidden

  int kernels = 0;  ///< how many share the launch, if the step is a kernel
  /// How often each block of a kernel waits for its peers. Such a kernel has `bytes_received` and `parts`
  /// too.
  std::int64_t exchanges = 0;

  /// What `Fusion::set_origin` said of its ops, each once. A program file's steps have none.
  std::vector<std::string> origins;
};

/// A tensor of the program as it is run: after rewrites, with the communication that it needs.
struct TensorDescription {
  std::string name;  ///< the program's, else one such as "T12"
  bool named = false;
  std::string op;
  std::vector<int> operands;  ///< positions in PlanDescription::tensors
  DType dtype = DType::F32;
  std::vector<std::int64_t> shape;
  std::optional<std::vector<std::int64_t>> local_shape;  ///< nothing on a rank outside its mesh
  std::string sharding;
  std::string origin;  ///< as for a step
};

/// What one rank does in one call.
struct PlanDescription {
  int rank = 0;
  int world_size = 1;
  std::string arch;
  SizeValues sizes;
  LinkModel links;
  std::vector<TensorDescription> tensors;
  std::vector<StepDescription> steps;
  std::int64_t workspace_bytes = 0;  ///< for tensors between steps, without the libraries' scratch
  std::int64_t peak_bytes = 0;       ///< inputs, outputs and workspace
  /// The length of the predicted timeline: compute's estimates, and the next two.
  double estimated_seconds = 0;
  double exposed_seconds = 0;   ///< in which only communication runs
  double slowdown_seconds = 0;  ///< that compute loses to the collectives beside it
  bool emulated = false;        ///< whether the measured times are the emulator's
  /// Where the plan has had to take a slower way, and why.
  std::vector<std::string> notes;

  double exposed_share() const { return estimated_seconds > 0 ? exposed_seconds / estimated_seconds : 0; }
};

MESHFUSE_API std::string to_text(const PlanDescription& plan);
/// The graph for Graphviz, with a box around each step.
MESHFUSE_API std::string to_dot(const PlanDescription& plan);
/// The report {"ranks": [...]}.
MESHFUSE_API std::string to_json(std::span<const PlanDescription> ranks);
/// One report of the ranks of several that `to_json` wrote, in other processes perhaps.
MESHFUSE_API std::string merge_json_reports(std::span<const std::string> reports);
/// A Chrome trace, which Perfetto opens, with a process for each rank and a track for each stream.
MESHFUSE_API std::string to_predicted_trace(std::span<const PlanDescription> ranks);
/// The same of the times that BoundCall::profile measured.
MESHFUSE_API std::string to_measured_trace(std::span<const PlanDescription> ranks);
/// One trace of the ranks of several.
MESHFUSE_API std::string merge_traces(std::span<const std::string> traces);

}  // namespace meshfuse
