#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "meshfuse/executor.h"
#include "meshfuse/external_op.h"

// Calls that hold each piece of memory only while their steps need it. docs/api.md has a worked example.
namespace meshfuse {

/// In bytes. Memory that a caller allocates is aligned to it, and a plan depends on addresses only modulo it.
inline constexpr std::size_t kBlockAlignment = 32;

/// Memory that comes and goes as one.
struct Block {
  enum class Role : std::uint8_t { Input, Output, Temporary };
  Role role = Role::Temporary;
  int position = 0;  ///< among the inputs or the outputs
  DType dtype = DType::U8;
  std::size_t bytes = 0;  ///< a multiple of the dtype's size, and maybe 0
};

/// A tensor in a block, which has the same dtype.
struct BlockView {
  int block = 0;
  std::int64_t offset = 0;  ///< in elements, as are the strides
  std::vector<std::int64_t> shape, strides;
};

/// A step of an external op that the caller runs in its own way, and whose results it allocates.
struct DelegatedStep {
  std::shared_ptr<const ExternalOpDefinition> op;
  std::string label;                               ///< as in errors
  std::vector<std::optional<BlockView>> operands;  ///< nothing for a number
  std::vector<BlockView> results;                  ///< each is all of a block that starts its life here
};

/// The caller's memory during one run. Blocks are named by their place in `OnDemandCall::blocks`.
///
/// All of it is ordered on the run's stream, as a caching allocator's memory is: work that is already on that
/// stream may still use a block that is acquired or released. No other stream needs a thought.
class MESHFUSE_API BlockSource {
 public:
  virtual ~BlockSource() = default;
  /// The first element of an output or a temporary, aligned to `kBlockAlignment`.
  virtual void* acquire(int block) = 0;
  /// Like `acquire`, where the next kernel is the last to read the block `dying`, of the same dtype and size,
  /// and could write over it. If nothing else needs that memory, this may return its address. `dying` is
  /// released as ever, and its memory must then stay.
  virtual void* acquire_in_place(int block, [[maybe_unused]] int dying) { return acquire(block); }
  /// An input or a temporary has had its last use. An input that an output overwrites is never released.
  virtual void release(int block) noexcept = 0;
  /// Enqueues one of `OnDemandCall::delegated_steps`, and sets the addresses of its results, whose blocks are
  /// not acquired. `numbers` are the values of the operands that are numbers.
  virtual void run_step(int step, std::span<const Number> numbers, std::span<void*> results);
};

/// A call whose shapes, strides and alignments are fixed. Each run asks for an output or a temporary just
/// before the first step that touches it, and lets an input or a temporary go just after the last.
///
/// One thread at a time may use it. With several ranks, making and running it count as `bind` and `run` do.
class MESHFUSE_API OnDemandCall {
 public:
  /// Picks the external ops whose steps the `BlockSource` is to run.
  using Delegates = std::function<bool(const ExternalOpDefinition&)>;

  /// Checks and compiles, and keeps no memory. `outputs` give layouts and have null data; the compiler lays
  /// out the others. Of the options, only the sizes, scalars and stream may be given.
  OnDemandCall(const Executor& executor, const TensorArguments& inputs, const TensorArguments& outputs = {},
               const RunOptions& options = {}, const Delegates& delegates = {});
  OnDemandCall(OnDemandCall&&) noexcept;
  OnDemandCall& operator=(OnDemandCall&&) noexcept;
  ~OnDemandCall();

  /// The inputs and then the outputs, in order of declaration, and then the temporaries. An output's block is
  /// unused if this rank lacks it or it overwrites an input.
  std::span<const Block> blocks() const;
  /// A step is left out, and so runs its op's own function, where a result cannot be a block of its own.
  std::span<const DelegatedStep> delegated_steps() const;
  /// The layouts of the outputs that this rank holds.
  DeviceTensors outputs() const;

  void set_scalar(std::string_view name, const Number& value);
  /// Asynchronous on the stream. `inputs` are the addresses of the first elements, by position, and equal
  /// modulo `kBlockAlignment` to those that it was made with. If it throws, the caller may release all
  /// blocks at once.
  void run(std::span<const void* const> inputs, BlockSource& source, Stream stream = nullptr);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace meshfuse
