// A row that is too long for one block, or is cut among devices, is scanned in runs. Each run then adds a
// *carry*, the sum of the runs before it. The carries are themselves a scan, of a far shorter row:
//
//   x          1 2 3   4 5 6   7
//   totals         6      15   7
//   carries        0       6  21
//   result     1 3 6  10 15 21  28
//
// Once each device is down to one total, those are gathered, so one number a row is all that it sends.
#include "ir/dim_mapping.h"
#include "layout/cuts.h"
#include "transforms/piece_editor.h"
#include "transforms/simplify.h"

namespace meshfuse::transforms {
namespace {

/// Where rows run across memory, a block takes at least 16 neighbours, and so has room for only short ones.
constexpr int64_t kLongestScannedColumn = 256;
constexpr int64_t kFewestNeighbouringColumns = 8;

struct ScanSetting {
  int64_t longest;       ///< of the rows that one block takes
  bool devices_descend;  ///< the first holds the last elements, as after a flip
  Guards& guards;
};

bool has_descending_devices(const ir::Tensor& tensor, int dim) {
  const layout::Cuts cuts = layout::effective_cuts(tensor.sharding.value(), dim);
  return layout::has_window(cuts) && cuts.front().window()->step < 0;
}

ir::TensorId scanned(PieceEditor& editor, ir::TensorId x, const ir::Scan& op, const ScanSetting& setting) {
  const int dim = op.dim;
  const DType dtype = editor[x].dtype;
  const Number zero = is_floating(dtype) ? Number(0.0) : int64_t{0};
  const Expr piece = editor.longest_piece(x, dim);
  const bool is_short = setting.guards.holds(le(piece, setting.longest));
  if (is_short && !editor.is_cut(x, dim)) {
    if (piece != 1) return editor.beside(x, op, {x}, dtype);
    return op.exclusive ? editor.beside(x, ir::Broadcast{}, {editor.number(zero, dtype)}, dtype) : x;
  }

  // Half of what a block could take leaves less padding, and room for more blocks on an SM.
  const Expr length = is_short ? piece : setting.longest / 2, count = is_short ? 1 : ceil_div(piece, length);
  const ir::TensorId runs = editor.in_runs(editor.resized(x, dim, count * length, zero), dim, count, length);
  ir::TensorId totals = editor.summed(runs, dim + 1);
  if (is_short) totals = editor.gathered(totals, dim);
  const bool reversed = op.reversed != (is_short && setting.devices_descend);
  const ir::TensorId carries = scanned(editor, totals, {dim, reversed, true}, setting);

  const std::vector<int> all_but_the_run = ir::other_dims(editor[runs].rank(), std::vector{dim + 1});
  const ir::TensorId within = scanned(editor, runs, {dim + 1, op.reversed, op.exclusive}, setting);
  const ir::TensorId before = editor.beside(runs, ir::Broadcast{all_but_the_run}, {carries}, dtype);
  return editor.resized_like(editor.joined(editor.pointwise(ir::PointwiseKind::Add, {within, before}), dim),
                             dim, x);
}

}  // namespace

ir::Graph expand_scans(ir::Graph sharded, int64_t longest_row, Guards& guards) {
  const auto is_scan = [](const ir::Tensor& tensor) { return tensor.as<ir::Scan>() != nullptr; };
  return expand_ops(std::move(sharded), guards, is_scan, [&](PieceEditor& editor, const ir::Tensor& tensor) {
    const ir::Scan& op = *tensor.as<ir::Scan>();
    const Expr neighbours = product(std::span(tensor.shape).subspan(op.dim + 1));
    const bool is_column = guards.holds(le(kFewestNeighbouringColumns, neighbours));
    return scanned(
        editor, tensor.operands[0], op,
        {is_column ? kLongestScannedColumn : longest_row, has_descending_devices(tensor, op.dim), guards});
  });
}

}  // namespace meshfuse::transforms
