#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "ir/backward.h"
#include "ir/graph.h"
#include "ops/axis_tree.h"
#include "ops/statement.h"
#include "support/check.h"

namespace meshfuse::ops {

using ir::TensorId;
using layout::Shape;

class Builder;

/// The derivative of several primitives as a whole. `grad` takes it in place of theirs.
struct CompositeDerivative {
  std::vector<TensorId> operands, results;
  /// It may hold the ids of tensors, but not their builder, which is copied with its Fusion.
  std::function<void(ir::Backward&, Builder&)> rule;
};

/// The state behind a Fusion: the graph so far, and what building it has assumed about sizes.
class Builder : public std::enable_shared_from_this<Builder> {
 public:
  ir::Graph graph;
  std::vector<Statement> statements;
  std::string origin;
  bool is_program_file = false;
  std::string_view op_name;   ///< of the API call in progress
  int calls_in_progress = 0;  ///< more than one where an op is built of other ops of the API
  std::unordered_set<std::string> input_names, output_names, parameter_names;
  /// What a tensor's methods have been told.
  struct AxisCalls {
    std::vector<AxisCall> calls;
    std::shared_ptr<const layout::Mesh> mesh;  ///< of its device axes
  };
  std::unordered_map<TensorId, AxisCalls> axis_calls;
  std::vector<TensorId> output_values;  ///< by output: the tensor that the program named
  std::unordered_map<TensorId, std::shared_ptr<const CompositeDerivative>> composites;  ///< by each result
  std::unordered_set<TensorId> bypassed_views;  ///< see `ir::Backward::bypass`
  /// Set where the graph is cut out of a program. It then has no statements of its own.
  struct Part {
    std::string name;
    std::shared_ptr<const Builder> whole;
  };
  std::optional<Part> part;

  /// Replaces the graph by a part of it, with the same dims, scalars and meshes.
  void become_part(std::string name, ir::Graph cut_out);

  /// Good until the next `add`.
  const ir::Tensor& operator[](TensorId id) const { return graph[id]; }
  TensorId add(ir::Op op, std::vector<TensorId> operands, DType dtype, Shape shape);
  /// All results of an op that has several, each with its dtype and shape.
  std::vector<TensorId> add_results(const ir::Op& op, const std::vector<TensorId>& operands,
                                    const std::vector<std::pair<DType, Shape>>& results);
  TensorId add_number(ir::Op op, std::vector<TensorId> operands, DType dtype);

  /// Does nothing where a result is one of the operands, which keeps the derivative that it has.
  void define_derivative(CompositeDerivative derivative);
  void define_derivative(std::vector<TensorId> operands, std::vector<TensorId> results,
                         std::function<void(ir::Backward&)> rule);

  /// The mesh that the tensor, or else one of its sources, was put on by name; else the first.
  std::shared_ptr<const layout::Mesh> mesh_of(TensorId id) const;
  void place(TensorId id, std::shared_ptr<const layout::Mesh> mesh) { named_meshes_[id] = std::move(mesh); }

  template <typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) const {
    fail("{}: {}", op_name, fmt::format(message, std::forward<Args>(args)...));
  }

  void check_name(std::string_view name) const;

  Expr add_dim(std::string name, std::optional<int64_t> default_value);
  /// Nothing if `e` uses a dim that has no default.
  std::optional<int64_t> default_of(const Expr& e) const;
  /// False if the defaults rule the condition out. Otherwise every call must meet it, and `need`
  /// tells one that does not what was wanted.
  [[nodiscard]] bool assume(const Expr& condition, std::string_view need);
  /// Assumes that two extents are equal, and rewrites the graph to use only the simpler of the two.
  /// So equal extents are always the same expression, and shapes read earlier are stale. Adding tensors of
  /// [n] and [m] requires n == m of every call, and turns an earlier shape [m, 2 * m] into [n, 2 * n].
  [[nodiscard]] bool unify(const Expr& a, const Expr& b);
  /// The same for each dim of two tensors. False if their ranks differ.
  [[nodiscard]] bool unify_shapes(TensorId x, TensorId y);
  /// `e` as the graph now spells it.
  Expr canonical(const Expr& e) const;

  /// "37", or "t=37" for a size with a default.
  std::string describe(const Expr& e) const;
  std::string describe(const Shape& shape) const;

 private:
  void check_shape(const Shape& shape);
  void respell(const Expr& from, const Expr& to);

  std::vector<std::shared_ptr<const layout::Mesh>> named_meshes_;  ///< by tensor
  Bindings defaults_;
  std::unordered_set<Expr> assumed_;
  Substitution solved_dims_;
  Substitution respelled_extents_;  ///< for whole extents that are not plain dims
};

/// Refuses a size that has grown past the limit, before work on it can take long or recurse deeply.
void check_complexity(const Expr& e);

}  // namespace meshfuse::ops
