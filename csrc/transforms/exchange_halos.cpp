// Restates stencils on a sharded dim so that only the edge rows of each shard cross.
//
// Take `y[i] = x[i - 1] + x[i + 1]`, which a program writes with a pad and two slices, and 12 rows on 3
// devices. The slices are first moved up to `x`, where each is a *shift* by a constant. Then the dim is
// folded into [3, 4], a chunk for each device, and a shift stays within a chunk but for its *halo*:
//
//   chunks            [0 1 2 3]  [4 5 6 7]  [8 9 10 11]
//   last rows         [3]        [7]        [11]
//   halo before       [-]        [3]        [7]           the last rows, one device on: the only exchange
//   shifted by -1     [- 0 1 2]  [3 4 5 6]  [7 8 9 10]    a cat of the halo and the chunk, which is inlined
//
// All of these are ordinary ops, so the result means the same however it is sharded in the end.
#include <algorithm>
#include <map>

#include "ir/factored_call.h"
#include "ir/op_info.h"
#include "layout/cuts.h"
#include "transforms/simplify.h"

namespace meshfuse::transforms {
namespace {

/// Past this many ops for one slice, the rest is sliced where it stands.
constexpr int kMaxOpsInShift = 256;

/// The cuts that divide a dim of some input or reshard into plain chunks.
struct Chunking {
  const layout::Mesh* mesh;
  layout::Cuts cuts;
  bool operator==(const Chunking&) const = default;
};

/// The dim of a tensor that is likely to be cut, and the length of the chunks that it comes from.
struct ChunkedDim {
  int dim;
  Expr chunk;
};

/// How a tensor's elements come about along one dim.
enum class Course : std::uint8_t {
  Uniform,    ///< all alike, as in a broadcast
  Displaced,  ///< a slice or cat, or an op on one alone
  Own,
};

/// The elements of a tensor that a slice or cat takes to its own indices from `first` to `end`.
struct Excerpt {
  enum class Kind : std::uint8_t {
    Whole,    ///< the operand does not have the dim
    Sliced,   ///< from the tensor as it lies
    Shifted,  ///< through a halo
    Remade,   ///< by the tensor's op, from excerpts of its operands
  };
  ir::TensorId tensor;
  int dim;
  Expr offset;  ///< index i is the tensor's i + offset
  Expr first, end;
  Kind kind = Kind::Sliced;
  std::vector<Excerpt> operands;
};

bool resizes(const ir::Tensor& tensor, int dim) {
  const auto* slice = tensor.as<ir::Slice>();
  const auto* concat = tensor.as<ir::Concat>();
  return (slice != nullptr && slice->dim == dim && slice->step == 1) ||
         (concat != nullptr && concat->dim == dim);
}

/// Whether the program has left its sharding, its loops and its memory to the compiler.
bool has_no_wishes(const ir::Tensor& tensor) {
  return !tensor.sharding && tensor.hand_schedule.empty() && !tensor.allocation;
}

/// By operand, the dim that becomes `dim` index for index, or -1 if the operand is the same all along it.
/// Nothing if a part of the tensor cannot be made from such parts of its operands.
std::optional<std::vector<int>> dims_of_operands(const ir::Graph& graph, ir::TensorId id, int dim) {
  const ir::Tensor& tensor = graph[id];
  const bool goes_by_links = ir::execution_of(tensor) == ir::Execution::View ||
                             tensor.as<ir::Pointwise>() != nullptr || tensor.as<ir::Concat>() != nullptr;
  if (!goes_by_links || !has_no_wishes(tensor)) return std::nullopt;
  std::vector<int> dims(tensor.operands.size(), -1);
  for (int position = 0; position < std::ssize(dims); ++position) {
    if (graph[tensor.operands[position]].is_number) continue;
    for (const ir::DimLink& link : ir::dim_links(graph, id, position)) {
      if (std::ranges::count(link.result_dims, dim) == 0) continue;
      if (link.kind != ir::DimLink::Kind::Same) return std::nullopt;
      dims[position] = link.operand_dims.front();
    }
  }
  // A reshape that adds a dim of extent 1 could not make it any longer.
  if (tensor.as<ir::Reshape>() != nullptr && dims.front() < 0) return std::nullopt;
  return dims;
}

class HaloMaker {
 public:
  HaloMaker(const ir::Graph& graph, Chunking chunking, Guards& guards)
      : graph_(graph),
        chunking_(std::move(chunking)),
        devices_(layout::part_count(chunking_.mesh, chunking_.cuts)),
        guards_(guards),
        needed_(graph.size()),
        result_(graph.without_tensors()),
        ids_(graph.size(), -1) {}

  std::optional<ir::Graph> run() && {
    for (ir::TensorId id = 0; id < graph_.size(); ++id) {
      chunked_.push_back(find_chunked_dim(id));
      courses_.emplace_back();
      for (int dim = 0; dim < graph_[id].rank(); ++dim) courses_[id].push_back(find_course(id, dim));
    }
    // Users come first, so that a pad which they all see through asks for no halo of its own.
    for (const ir::InputDeclaration& input : graph_.inputs) needed_[input.tensor] = true;
    for (const ir::OutputDeclaration& output : graph_.outputs) needed_[output.tensor] = true;
    for (ir::TensorId id = graph_.size(); id-- > 0;) {
      if (needed_[id]) find_needs(id);
    }
    if (halos_.empty()) return std::nullopt;
    for (ir::TensorId id = 0; id < graph_.size(); ++id) {
      if (needed_[id]) ids_[id] = rewrite(id);
    }
    result_.redirect(ids_);
    return std::move(result_);
  }

 private:
  /// A tensor that is shifted: how far either way, and what the new graph has of it.
  struct Halo {
    Expr chunk;
    int64_t rows_before = 0, rows_after = 0;
    ir::TensorId chunks = -1, before = -1, after = -1;
  };

  std::optional<ChunkedDim> find_chunked_dim(ir::TensorId id) const {
    const ir::Tensor& tensor = graph_[id];
    if (tensor.sharding) {
      for (int dim = 0; dim < tensor.rank() && tensor.sharding->mesh.get() == chunking_.mesh; ++dim) {
        if (layout::effective_cuts(*tensor.sharding, dim) == chunking_.cuts)
          return ChunkedDim{dim, ceil_div(tensor.shape[dim], devices_)};
      }
      return std::nullopt;
    }
    for (int position = 0; position < std::ssize(tensor.operands); ++position) {
      const std::optional<ChunkedDim>& from = chunked_[tensor.operands[position]];
      for (const ir::DimLink& link : from ? ir::dim_links(graph_, id, position) : ir::Links{}) {
        if (link.operand_dims.empty() || link.operand_dims.front() != from->dim || link.result_dims.empty())
          continue;
        const int dim = link.result_dims.front();
        const bool keeps_chunks = link.kind == ir::DimLink::Kind::Same || resizes(tensor, dim);
        return ChunkedDim{dim, keeps_chunks ? from->chunk : ceil_div(tensor.shape[dim], devices_)};
      }
    }
    return std::nullopt;
  }

  Course find_course(ir::TensorId id, int dim) const {
    if (resizes(graph_[id], dim)) return Course::Displaced;
    const std::optional<std::vector<int>> dims = dims_of_operands(graph_, id, dim);
    if (!dims) return Course::Own;
    std::map<ir::TensorId, Course> varying;
    for (size_t position = 0; position < dims->size(); ++position) {
      const ir::TensorId operand = graph_[id].operands[position];
      if ((*dims)[position] >= 0 && courses_[operand][(*dims)[position]] != Course::Uniform)
        varying[operand] = courses_[operand][(*dims)[position]];
    }
    return varying.empty() ? Course::Uniform : varying.size() == 1 ? varying.begin()->second : Course::Own;
  }

  void find_needs(ir::TensorId id) {
    const ir::Tensor& tensor = graph_[id];
    for (const ir::TensorId fellow : ir::fellow_results(graph_, id)) needed_[fellow] = true;
    const std::optional<ChunkedDim>& chunked = chunked_[id];
    if (chunked && resizes(tensor, chunked->dim) && has_no_wishes(tensor) &&
        guards_.holds(lt(chunked->chunk, tensor.shape[chunked->dim]))) {
      ops_left_ = kMaxOpsInShift;
      excerpts_.emplace(id, traced({id, chunked->dim, 0, 0, tensor.shape[chunked->dim]}, chunked->chunk));
    } else {
      for (const ir::TensorId operand : tensor.operands) needed_[operand] = true;
    }
  }

  /// Follows an excerpt up through slices, cats and the ops between them.
  Excerpt traced(Excerpt excerpt, const Expr& chunk) {
    const ir::Tensor& tensor = graph_[excerpt.tensor];
    const bool may_go_on = --ops_left_ > 0 && has_no_wishes(tensor);
    if (may_go_on && resizes(tensor, excerpt.dim)) return traced_through_resize(excerpt, chunk);
    const bool fits = guards_.holds(le(tensor.shape[excerpt.dim], chunk * devices_));
    const bool is_own = courses_[excerpt.tensor][excerpt.dim] == Course::Own && !ir::widens(graph_, tensor);
    const auto dims = may_go_on && (!is_own || !fits) ? dims_of_operands(graph_, excerpt.tensor, excerpt.dim)
                                                      : std::nullopt;
    if (dims) {
      excerpt.kind = Excerpt::Kind::Remade;
      for (size_t position = 0; position < dims->size(); ++position) {
        Excerpt operand{tensor.operands[position], (*dims)[position], excerpt.offset, excerpt.first,
                        excerpt.end};
        if (operand.dim < 0) {
          operand.kind = Excerpt::Kind::Whole;
          needed_[operand.tensor] = true;
        }
        excerpt.operands.push_back(operand.dim < 0 ? operand : traced(operand, chunk));
      }
      return excerpt;
    }
    needed_[excerpt.tensor] = true;
    if (fits && comes_from_neighbours(excerpt, chunk)) {
      excerpt.kind = Excerpt::Kind::Shifted;
      Halo& halo = halos_.try_emplace({excerpt.tensor, excerpt.dim}, Halo{chunk}).first->second;
      halo.rows_before = std::max(halo.rows_before, -excerpt.offset.value());
      halo.rows_after = std::max(halo.rows_after, excerpt.offset.value());
    }
    return excerpt;
  }

  Excerpt traced_through_resize(Excerpt excerpt, const Expr& chunk) {
    const ir::Tensor& tensor = graph_[excerpt.tensor];
    Expr start = tensor.as<ir::Slice>() != nullptr ? -tensor.as<ir::Slice>()->start : 0;
    for (const ir::TensorId operand : tensor.operands) {
      const Expr offset = excerpt.offset - start, extent = graph_[operand].shape[excerpt.dim];
      const Expr first = guards_.holds(le(-offset, excerpt.first)) ? excerpt.first : -offset;
      const Expr end = guards_.holds(le(excerpt.end, extent - offset)) ? excerpt.end : extent - offset;
      if (guards_.holds(lt(first, end)))
        excerpt.operands.push_back(traced({operand, excerpt.dim, offset, first, end}, chunk));
      start = start + extent;
    }
    excerpt.kind = Excerpt::Kind::Remade;
    return excerpt.operands.size() == 1 ? excerpt.operands.front() : excerpt;
  }

  /// Whether it spans several devices, each of which lacks only rows that the next one has.
  bool comes_from_neighbours(const Excerpt& excerpt, const Expr& chunk) {
    const std::optional<ChunkedDim>& chunked = chunked_[excerpt.tensor];
    const auto known = halos_.find({excerpt.tensor, excerpt.dim});
    const int64_t distance = std::abs(excerpt.offset.constant().value_or(0));
    return distance > 0 && chunked && chunked->dim == excerpt.dim &&
           (known == halos_.end() || known->second.chunk == chunk) && guards_.holds(lt(distance, chunk)) &&
           guards_.holds(both(lt(chunk, excerpt.end - excerpt.first), le(excerpt.end, chunk * devices_)));
  }

  ir::TensorId rewrite(ir::TensorId id) {
    ir::Tensor tensor = graph_[id];
    const auto excerpt = excerpts_.find(id);
    if (excerpt == excerpts_.end()) {
      for (ir::TensorId& operand : tensor.operands) operand = ids_[operand];
      return result_.add(std::move(tensor));
    }
    const ir::TensorId first_new = result_.size(), made = make(excerpt->second);
    if (made >= first_new) result_[made].name = tensor.name;
    return made;
  }

  ir::TensorId make(const Excerpt& excerpt) {
    const Expr extent = excerpt.end - excerpt.first;
    switch (excerpt.kind) {
      case Excerpt::Kind::Whole: return ids_[excerpt.tensor];
      case Excerpt::Kind::Sliced:
        return slice(ids_[excerpt.tensor], excerpt.dim, excerpt.first + excerpt.offset, extent);
      case Excerpt::Kind::Shifted: return slice(shift(excerpt), excerpt.dim, excerpt.first, extent);
      case Excerpt::Kind::Remade: break;
    }
    ir::Tensor tensor = graph_[excerpt.tensor];
    tensor.name.clear();
    tensor.shape[excerpt.dim] = extent;
    tensor.operands.clear();
    for (const Excerpt& operand : excerpt.operands) tensor.operands.push_back(make(operand));
    return result_.add(std::move(tensor));
  }

  ir::TensorId shift(const Excerpt& excerpt) {
    const int within = excerpt.dim + 1;
    const int64_t offset = excerpt.offset.value();
    const Halo& halo = halo_of(excerpt.tensor, excerpt.dim);
    const ir::TensorId shifted = offset < 0
                                     ? concat(slice(halo.before, within, halo.rows_before + offset, -offset),
                                              slice(halo.chunks, within, 0, halo.chunk + offset), within)
                                     : concat(slice(halo.chunks, within, offset, halo.chunk - offset),
                                              slice(halo.after, within, 0, offset), within);
    layout::Shape unfolded = graph_[excerpt.tensor].shape;
    unfolded[excerpt.dim] = halo.chunk * devices_;
    return view(ir::Reshape{}, shifted, std::move(unfolded));
  }

  const Halo& halo_of(ir::TensorId id, int dim) {
    Halo& halo = halos_.at({id, dim});
    if (halo.chunks >= 0) return halo;
    ir::TensorId whole = ids_[id];
    layout::Shape folded = graph_[id].shape;
    if (const Expr missing = halo.chunk * devices_ - folded[dim]; missing != 0)
      whole = concat(whole, zeros(whole, dim, missing), dim);
    folded[dim] = halo.chunk;
    folded.insert(folded.begin() + dim, devices_);
    halo.chunks = view(ir::Reshape{}, whole, std::move(folded));
    if (halo.rows_before > 0) {
      const ir::TensorId last = slice(halo.chunks, dim + 1, halo.chunk - halo.rows_before, halo.rows_before);
      halo.before = concat(zeros(last, dim, 1), slice(last, dim, 0, devices_ - 1), dim);
    }
    if (halo.rows_after > 0) {
      const ir::TensorId first = slice(halo.chunks, dim + 1, 0, halo.rows_after);
      halo.after = concat(slice(first, dim, 1, devices_ - 1), zeros(first, dim, 1), dim);
    }
    return halo;
  }

  ir::TensorId view(ir::Op op, ir::TensorId operand, layout::Shape shape) {
    return result_.add({.op = std::move(op),
                        .operands = {operand},
                        .dtype = result_[operand].dtype,
                        .shape = std::move(shape),
                        .origin = result_[operand].origin});
  }

  layout::Shape resized(ir::TensorId id, int dim, const Expr& extent) const {
    layout::Shape shape = result_[id].shape;
    shape[dim] = extent;
    return shape;
  }

  ir::TensorId slice(ir::TensorId id, int dim, const Expr& start, const Expr& extent) {
    if (start == 0 && extent == result_[id].shape[dim]) return id;
    return view(ir::Slice{dim, start}, id, resized(id, dim, extent));
  }

  ir::TensorId concat(ir::TensorId first, ir::TensorId second, int dim) {
    const Expr extent = result_[first].shape[dim] + result_[second].shape[dim];
    const ir::TensorId id = view(ir::Concat{dim}, first, resized(first, dim, extent));
    result_[id].operands.push_back(second);
    return id;
  }

  /// They fill places that no excerpt reaches.
  ir::TensorId zeros(ir::TensorId like, int dim, const Expr& extent) {
    const ir::TensorId zero =
        result_.add({.op = ir::Constant{int64_t{0}}, .dtype = result_[like].dtype, .is_number = true});
    return view(ir::Broadcast{}, zero, resized(like, dim, extent));
  }

  const ir::Graph& graph_;
  Chunking chunking_;
  int64_t devices_;
  Guards& guards_;
  std::vector<std::optional<ChunkedDim>> chunked_;
  std::vector<std::vector<Course>> courses_;
  std::vector<bool> needed_;
  std::map<ir::TensorId, Excerpt> excerpts_;
  std::map<std::pair<ir::TensorId, int>, Halo> halos_;
  int ops_left_ = 0;
  ir::Graph result_;
  std::vector<ir::TensorId> ids_;
};

std::vector<Chunking> chunkings_in(const ir::Graph& graph) {
  std::vector<Chunking> found;
  const auto is_plain = [](const layout::Cut& cut) {
    return std::holds_alternative<layout::Chunks>(cut.kind);
  };
  for (const ir::Tensor& tensor : graph.tensors) {
    for (int dim = 0; tensor.sharding && dim < tensor.rank(); ++dim) {
      const Chunking chunking{tensor.sharding->mesh.get(), layout::effective_cuts(*tensor.sharding, dim)};
      if (!chunking.cuts.empty() && std::ranges::all_of(chunking.cuts, is_plain) &&
          std::ranges::count(found, chunking) == 0)
        found.push_back(chunking);
    }
  }
  return found;
}

}  // namespace

std::optional<ir::Graph> exchange_halos(const ir::Graph& graph, Guards& guards) {
  std::optional<ir::Graph> result;
  for (Chunking& chunking : chunkings_in(graph)) {
    if (const auto restated = HaloMaker(result ? *result : graph, std::move(chunking), guards).run())
      result = remove_redundancy(*restated);
  }
  return result;
}

}  // namespace meshfuse::transforms
