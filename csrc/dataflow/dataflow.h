#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/graph.h"
#include "layout/domain.h"

namespace meshfuse::dataflow {

using ValueId = int;
/// Global, whatever the sharding: only loads and stores turn them into places in a device's piece.
using Coordinates = std::vector<Expr>;

/// One element of a tensor, at coordinates that are functions of a kernel's root axes.
struct Value {
  enum class Kind : std::uint8_t {
    Load,    ///< of `tensor` at `coordinates`, where `expr` holds; 0 elsewhere
    Number,  ///< the number `tensor`
    Zero,
    Absent,     ///< an addend that this device lacks: -0, which changes no sum, not even a zero's sign
    Index,      ///< `expr`, as i64 or bool
    Compute,    ///< `op` of the operands
    Random,     ///< operands: seed, stream, counter and word
    Bounded,    ///< binds the variable `coordinates[0]` to the operand, or to its own last value if that is
                ///< out of range, which is an error where `expr` holds
    Reduction,  ///< the state of `tensor` over the `reduced` roots; operands: the element (and its position),
                ///< or fields, for each of its `elements`. It skips them where `expr` holds. The state of a
                ///< scan or a sort has a place for each element, so its fields vary along the row.
    Field,      ///< number `expr` of a Reduction
    Received,  ///< what lies in plane `coordinates[1]` of message `coordinates[0]`, where `expr` holds. It is
               ///< the same along the `reduced` roots. Its operands are sent, and only have to come first.
  };
  Kind kind = Kind::Zero;
  DType dtype = DType::F32;
  std::vector<ValueId> operands;
  Expr expr;
  ir::TensorId tensor = 0;
  Coordinates coordinates;
  ir::Pointwise op;
  layout::RootSet reduced = 0;
  int64_t elements = 1;  ///< that a Reduction takes at each point of the loops

  bool operator==(const Value&) const = default;

  /// Whether other threads have a part in it, so that a stage cannot compute it from its operands.
  bool comes_from_others() const { return kind == Kind::Field || kind == Kind::Received; }
};

/// Inlines ops by substitution: each maps its result's coordinates to its operands', down to tensors
/// that are in memory. Equal values are made once, and operands come before their users.
///
/// With x and b in memory, y = transpose(x) + b at {i, j} gives
///
///   0  Load x at {j, i}
///   1  Load b at {j}
///   2  Compute Add of 0 and 1
///
/// The transpose and the broadcast leave no value behind, only other coordinates.
class Dataflow {
 public:
  struct Addend {
    Coordinates at;  ///< in the result
    Expr mask;       ///< whether that is on this device
    ValueId value;
  };

  /// A Concat whose operand is chosen at run time: the first whose end is past the coordinate.
  struct Seams {
    Expr coordinate;
    std::vector<Expr> ends;
  };

  Dataflow(const ir::Graph& graph, std::function<bool(ir::TensorId)> in_memory)
      : graph_(&graph), in_memory_(std::move(in_memory)) {}

  /// A load if the tensor is in memory, else its op. Nothing is loaded where `mask` fails.
  ValueId read(ir::TensorId id, Coordinates at, const Expr& mask = 1);
  /// The tensor's op, wherever the tensor is.
  ValueId compute(ir::TensorId id, const Coordinates& at, const Expr& mask = 1);
  /// The state of a Reduce whose operand is visited at `at` (less any dim of fields).
  ValueId reduce(ir::TensorId id, const Coordinates& at, layout::RootSet reduced) {
    return state_of(id, addends(id, at), 1, reduced);
  }
  /// What one element gives the state of a Reduce.
  std::vector<ValueId> addends(ir::TensorId id, const Coordinates& at, const Expr& mask = 1);
  /// What one element gives the state of a Scan or a SortKeys.
  std::vector<ValueId> ordered_operands(ir::TensorId id, const Coordinates& at, const Expr& mask = 1);
  /// The state of a Reduce that takes the addends of several elements at once.
  ValueId state_of(ir::TensorId id, std::vector<ValueId> operands, int64_t elements, layout::RootSet reduced,
                   const Expr& mask = 1);
  /// What a Scatter adds or stores for the element of its source at `at`.
  Addend scatter(ir::TensorId id, const Coordinates& at);
  /// From now on `value` is the tensor: the caller knows that it is only read where it was computed.
  void define(ir::TensorId id, ValueId value) { defined_[id] = value; }
  /// Until it is defined, the tensor reads as zeros: the caller knows that no such read reaches a result.
  void rule_out(ir::TensorId id) { ruled_out_.insert(id); }
  ValueId field(ValueId reduction, int64_t number);
  ValueId converted(ValueId value, DType dtype);
  /// The value that is equal to it, or else a new one.
  ValueId add(Value value);

  const Value& operator[](ValueId id) const { return values_[id]; }
  ValueId size() const { return static_cast<ValueId>(values_.size()); }
  /// Its operands, and the Bounded values whose variables it mentions.
  std::vector<ValueId> inputs_of(ValueId id) const;
  std::vector<ValueId> bounded_in(const Expr& e) const;
  /// `targets` and all that they need, ascending, without looking behind values that `stop` accepts.
  std::vector<ValueId> needed_by(std::span<const ValueId> targets,
                                 const std::function<bool(ValueId)>& stop) const;
  /// Every tensor that was inlined.
  const std::vector<ir::TensorId>& evaluated() const { return evaluated_; }
  const std::vector<Seams>& seams() const { return seams_; }
  /// Whether a flip was inlined, so that some loads may run backwards.
  bool has_flips() const { return has_flips_; }

 private:
  struct ValueHash {
    size_t operator()(const Value& value) const;
  };
  ValueId index(const Expr& e, DType dtype);
  ValueId choose(const Expr& condition, ValueId if_true, ValueId if_false);
  ValueId zero(DType dtype) { return add({.kind = Value::Kind::Zero, .dtype = dtype}); }
  ValueId absent(DType dtype) { return add({.kind = Value::Kind::Absent, .dtype = dtype}); }
  bool is_zero(ValueId id) const;  ///< and not -0
  ValueId read_operand(ir::TensorId id, int position, const Coordinates& at, const Expr& mask);
  /// The element of an index tensor as a variable; `extent` stands for any index out of range.
  Expr bounded_index(ir::TensorId index, const Coordinates& at, const Expr& extent, const Expr& mask = 1);
  ValueId concatenate(ir::TensorId id, int dim, const Coordinates& at, const Expr& mask);
  ValueId gather(ir::TensorId id, int dim, const Coordinates& at, const Expr& mask);
  ValueId resize_piece(ir::TensorId id, int dim, const Coordinates& at, const Expr& mask);
  ValueId reshard(ir::TensorId id, const Coordinates& at, const Expr& mask);

  const ir::Graph* graph_;
  std::function<bool(ir::TensorId)> in_memory_;
  std::vector<Value> values_;
  std::unordered_map<Value, ValueId, ValueHash> ids_;
  std::unordered_map<Value, ValueId, ValueHash> reads_;  ///< by the Load that each read stands for
  std::unordered_map<ir::TensorId, ValueId> defined_;
  std::unordered_set<ir::TensorId> ruled_out_;
  std::unordered_map<Expr, ValueId> bounded_;
  std::vector<ir::TensorId> evaluated_;
  std::vector<Seams> seams_;
  bool has_flips_ = false;
};

}  // namespace meshfuse::dataflow
