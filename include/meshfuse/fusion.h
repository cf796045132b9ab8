#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "meshfuse/error.h"
#include "meshfuse/mesh.h"
#include "meshfuse/tensor.h"

namespace meshfuse {

/// Values for a fusion's run-time numbers, by name.
using ScalarValues = std::map<std::string, Number, std::less<>>;

struct InputOptions {
  std::vector<Shard> shard;  ///< one entry a dim; empty is replicated
  std::vector<Partial> partial;
  std::optional<Mesh> mesh;  ///< by default that of the axes named, else the fusion's first
  // The layout that planning without data assumes. An executor takes whatever it is given.
  std::vector<int> order;     ///< dims from outermost to innermost in memory; empty is row-major
  std::vector<Size> strides;  ///< of each device's piece, in elements
  Size offset;                ///< in elements from a 256-byte-aligned base
};

struct OutputOptions {
  std::vector<Shard> shard;  ///< one entry a dim; empty, without `partial`, leaves it to the compiler
  std::vector<Partial> partial;
  std::optional<Mesh> mesh;    ///< by default that of the axes named, else the tensor's
  std::vector<int> order;      ///< empty leaves it to the compiler
  std::optional<Tensor> into;  ///< the input that the result overwrites
};

struct InputDescription {
  std::string name;
  DType dtype = DType::F32;
  std::vector<Size> shape;
  std::vector<int> order;     ///< empty is row-major
  std::vector<Size> strides;  ///< empty is dense in `order`
  Size offset;
};

struct OutputDescription {
  std::string name;
  DType dtype = DType::F32;
  std::vector<Size> shape;
  std::optional<std::string> into;  ///< the name of the input that it overwrites
};

/// One sharded tensor program. Declare its inputs here, apply the functions of meshfuse/ops.h, and
/// declare its outputs. One thread at a time may build it. A copy is a snapshot: tensors and sizes
/// go on belonging to the original.
class MESHFUSE_API Fusion {
 public:
  Fusion();
  Fusion(const Fusion& other);
  Fusion& operator=(const Fusion& other);
  Fusion(Fusion&&) noexcept = default;
  Fusion& operator=(Fusion&&) noexcept = default;
  ~Fusion() = default;

  /// `devices` lists ranks in row-major order; empty is 0, 1, 2, ...
  Mesh mesh(const std::vector<std::pair<std::string, std::int64_t>>& axes, std::vector<int> devices = {},
            std::string name = {});
  /// A symbolic size: one kernel serves many values. Where building needs a value (is this extent 1,
  /// and so broadcast?) it goes by the default, and calls must then agree on that point.
  Size dim(std::string name, std::optional<std::int64_t> default_value = {});
  /// A run-time number of the default's type. A new value never recompiles.
  Tensor scalar(std::string name, Number default_value);
  /// `shape` is global.
  Tensor input(std::string name, DType dtype, const std::vector<Size>& shape,
               const InputOptions& options = {});
  void output(std::string name, const Tensor& tensor, const OutputOptions& options = {});

  /// A plain number or a size as a number of this fusion, for ops that have no tensor operand.
  Tensor number(const Operand& value);
  Tensor full(DType dtype, const std::vector<Size>& shape, const Operand& value);
  Tensor arange(DType dtype, const Size& count);
  /// Uniform f32 in [0, 1), the same under every sharding. `seed` and `stream` are integers, or i64
  /// tensors of rank 0.
  Tensor rand(const std::vector<Size>& shape, const Operand& seed, const Operand& stream = 0);

  /// Errors, plans, dumps and profiler ranges cite `origin`, say "FILE:LINE", for what is built from now on.
  void set_origin(std::string origin);

  /// The highest rank of any mesh, plus one.
  int world_size() const;
  std::vector<InputDescription> inputs() const;
  std::vector<OutputDescription> outputs() const;
  /// Of the dims that have one.
  SizeValues default_sizes() const;
  ScalarValues default_scalars() const;

 private:
  friend struct ops::Access;
  std::shared_ptr<ops::Builder> builder_;
};

}  // namespace meshfuse
