#pragma once

#include "compile/memory_view.h"
#include "compile/reusable_plan.h"
#include "device/gemm.h"
#include "device/kernel.h"
#include "device/strided_tensor.h"
#include "sharding/reshard/transfer.h"

namespace meshfuse::compile {

struct LaunchValues {
  Grid grid{};
  int first_argument = 0;  ///< in CallPlan::kernel_arguments
};

/// What a rank does for one part of a collective step.
struct TransferValues : sharding::Transfer {
  /// The count to give the library, if there is a `collective`. A bucket crosses in its first part's call,
  /// whose count then spans it all; its other parts have 0.
  int64_t library_count = 0;
};

struct CopyValues {
  int64_t read_bytes = 0, written_bytes = 0;
  int64_t rounds = 0;  ///< of a copy between ranks
};

/// The values of a plan's expressions for one signature: all that its steps need but addresses and scalars.
struct CallPlan {
  struct Buffer {
    int argument = -1;  ///< the program's input or output that it is; -1 in the workspace
    int64_t workspace_offset = 0;
    ByteRange span;  ///< from its address
    int64_t tensor_bytes = 0;
    std::optional<dataflow::BufferId> first_of_bucket;  ///< set for the buffers that must follow that one
  };
  struct Output {
    std::vector<int64_t> shape, strides;
  };
  /// A kernel argument that each run fills in.
  struct LateArgument {
    int index = 0;
    int source = 0;  ///< a buffer, or a slot of the number program
    DType dtype = DType::I64;
  };

  std::shared_ptr<const ReusablePlan> reusable;
  Signature signature;
  std::vector<Buffer> buffers;
  std::vector<std::optional<Output>> outputs;  ///< nothing where the rank holds no piece
  std::vector<ByteRange> argument_spans;       ///< empty where the rank holds no element
  int64_t workspace_bytes = 0;

  struct Slot {
    int values = 0;        ///< in the table for its kind of step
    int first_region = 0;  ///< in `region_offsets`
  };
  std::vector<Slot> slots;  ///< by step
  std::vector<LaunchValues> launches;
  std::vector<Gemm> products;  ///< without their pointers
  /// Of each factored call: its operands and then its results, without addresses and numbers.
  std::vector<std::vector<StridedTensor>> strided_calls;
  std::vector<std::vector<TransferValues>> communications;
  std::vector<CopyValues> copies;
  std::vector<int64_t> region_offsets;  ///< of the reads, then the writes, of each step that is no launch

  /// Every kernel's arguments end to end, each in the low bytes of its word.
  std::vector<std::uint64_t> kernel_arguments;
  std::vector<LateArgument> pointer_arguments, number_arguments;
  std::vector<int> flag_arguments;
  std::vector<Number> number_slots;

  const Plan& plan() const { return reusable->plan; }
  const LaunchValues& launch(host::StepId step) const { return launches[slots[step].values]; }
  const Gemm& product(host::StepId step) const { return products[slots[step].values]; }
  const std::vector<StridedTensor>& pieces(host::StepId step) const {
    return strided_calls[slots[step].values];
  }
  const CopyValues& copy(host::StepId step) const { return copies[slots[step].values]; }
  /// By part.
  const std::vector<TransferValues>& transfers(host::StepId step) const {
    return communications[slots[step].values];
  }
};

CallPlan evaluate_plan(const Program& program, std::shared_ptr<const ReusablePlan> reusable,
                       const Signature& signature, const ExpressionTable::Values& values, int rank,
                       const sharding::NodeOfRank& node_of);

}  // namespace meshfuse::compile
