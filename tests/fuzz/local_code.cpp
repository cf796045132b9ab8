#include "fuzz/local_code.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "fuzz/placements.h"
#include "fuzz/random_ops.h"
#include "support/dtype.h"

namespace meshfuse::fuzz {

std::string without_local_tensors(std::string text) {
  for (const char* op : {"to_local(", "from_local("}) {
    for (size_t at = 0; (at = text.find(op, at)) != std::string::npos;)
      text.replace(at, std::strlen(op), "reshard(");
  }
  return text;
}

Value random_local_code(Draft& draft, const Value& x) {
  harness::Draws& draws = draft.draws;
  if (draft.meshes.size() != 1 || draft.is_differentiated || x.rank() == 0 || x.dtype == DType::Bool)
    return x;
  const DraftMesh& mesh = draft.meshes[0];
  Cuts cuts(x.rank());
  std::vector<std::int64_t> parts(x.rank(), 1);
  for (const int axis : draws.permutation(mesh.axes.size())) {
    const int dim = draws.index(cuts.size());
    const bool is_constant = x.shape[dim].text == std::to_string(x.shape[dim].value);
    if (!is_constant || x.shape[dim].value < parts[dim] * mesh.sizes[axis] || draws.chance(15)) continue;
    cuts[dim].push_back(mesh.axes[axis]);
    parts[dim] *= mesh.sizes[axis];
  }
  if (std::ranges::all_of(cuts, &Cuts::value_type::empty)) return x;
  std::string even = draft.use(x);
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (const std::int64_t rest = x.shape[dim].value % parts[dim]; rest > 0)
      even = call_text("slice", {even, std::to_string(dim), "0", std::to_string(-rest)});
  }
  const std::string piece = call_text("to_local", {even, cuts_text(cuts)});
  const auto joined = [&](const std::string& local, Contents contents) {
    return draft.define(call_text("from_local", {local, cuts_text(cuts)}), contents);
  };

  const int dim = draws.index(cuts.size());
  const std::string dim_text = std::to_string(dim);
  const Contents sums = sum_of(x, x.shape[dim].value, compute_type(x.dtype));
  if (!cuts[dim].empty() && may_be_partial({sums, {}, x.dtype}) && draws.chance(50)) {
    const std::vector<std::string> partial = std::exchange(cuts[dim], {});
    return draft.define(call_text("from_local", {call_text("sum", {piece, dim_text, "True"}), cuts_text(cuts),
                                                 "partial=" + list_text(partial)}),
                        sums);
  }
  if (cuts[dim].empty() && draws.chance(70)) {
    if (draws.chance(30)) return joined(call_text("flip", {piece, dim_text}), x);
    return joined(draws.chance(50) ? call_text("cumsum", {piece, dim_text})
                                   : call_text("sum", {piece, dim_text, "True"}),
                  sums);
  }
  if (dim > 0 && draws.chance(50)) {
    std::swap(cuts[0], cuts[dim]);
    return joined(call_text("transpose", {piece, "0", dim_text}), x);
  }
  return joined(draws.chance(25) ? piece : call_text("abs", {piece}), x);
}

}  // namespace meshfuse::fuzz
