#pragma once

#include <unordered_set>

#include "meshfuse/on_demand.h"
#include "torch_api.h"

namespace meshfuse::python {

/// An on-demand call whose blocks are PyTorch's tensors. All of it needs the GIL, which `run` lets go of
/// except while it deals with tensors.
class TorchCall final : private BlockSource {
 public:
  /// What the call is bound to, beside its inputs.
  struct Request {
    using Layout = std::pair<std::vector<std::int64_t>, std::vector<std::int64_t>>;  ///< shape and strides
    SizeValues sizes;
    std::vector<std::string> scalars;  ///< the names of those that each run gives
    std::map<std::string, Layout> outputs;
    std::vector<int> read_only;  ///< the positions of inputs whose memory no other tensor may take over
  };

  /// `torch` must outlive it. `inputs` are by position, with nothing for one that this rank lacks.
  TorchCall(const TorchApi& torch, Executor executor, std::span<const std::optional<DLTensor>> inputs,
            const Request& request);

  /// Throws what binding would if the fusion refuses the call, but neither compiles nor communicates.
  static void plan(const Executor& executor, std::span<const std::optional<DLTensor>> inputs,
                   const Request& request);

  bool is_running() const { return is_running_; }
  /// Whether an input that is overwritten spans some of the same addresses as another.
  bool may_write_over_another(std::span<const std::optional<DLTensor>> inputs) const;
  /// Empties `tensors`, of which `inputs` are the views. Gives the outputs in order, with None for one that
  /// this rank lacks.
  nb::list run(nb::list& tensors, std::span<const std::optional<DLTensor>> inputs,
               std::span<const Number> scalars);

 private:
  /// The arguments that `TorchApi::view` needs for a BlockView.
  struct View {
    nb::tuple layout;
    nb::int_ offset;
  };
  struct Step {
    nb::object function;
    std::vector<View> operands, results;
  };

  void lay_out_blocks();
  void prepare_steps();
  void set_scalars(std::span<const Number> scalars);
  nb::list take_outputs();

  void* acquire(int block) override;
  void* acquire_in_place(int block, int dying) override;
  void release(int block) noexcept override;
  void drop_released();
  void run_step(int position, std::span<const Number> numbers, std::span<void*> results) override;
  nb::tuple call_function(int position, std::span<const Number> numbers) const;
  /// The address of a tensor that can be the memory of this result as it is.
  std::optional<void*> adoptable(nb::handle tensor, const DelegatedStep& step, size_t result,
                                 std::span<void* const> earlier_results) const;
  void* copy_result(nb::handle tensor, int position, size_t result);

  const TorchApi& torch_;
  Executor executor_;
  OnDemandCall call_;
  std::vector<nb::tuple> layouts_;                 ///< by block, for those that are allocated
  std::vector<std::optional<int>> output_blocks_;  ///< where each output is at the end
  std::unordered_set<int> overwritten_;            ///< positions of inputs
  std::unordered_set<int> read_only_;              ///< the same
  std::vector<Step> steps_;
  std::vector<std::pair<std::string, std::optional<Number>>> scalars_;  ///< with their last values

  bool is_running_ = false;
  std::vector<nb::object> tensors_;     ///< by block, while it is held
  std::vector<const void*> addresses_;  ///< the same
  std::vector<int> released_;           ///< blocks that are held until the GIL is
};

}  // namespace meshfuse::python
