// Puts a width into words. Nothing here decides anything, so it reads sizes without recording guards.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "symbolic/linearize.h"
#include "vectorize/proposal.h"

namespace meshfuse::vectorize {
namespace {

using Kind = Expr::Kind;

class WidthExplainer {
 public:
  WidthExplainer(const dataflow::KernelContext& context, const dataflow::Access& access)
      : problem_(context.problem),
        guards_(context.guards),
        access_(access),
        tensor_(problem_.graph[access.tensor]),
        limit_(context.target.max_vector_bytes / size_of(access.dtype)) {}

  AccessWidth explain(std::span<const layout::AxisId> chain, int width, int64_t lanes) {
    project(chain);
    return {.buffer = problem_.memory[access_.tensor].buffer.value(),
            .is_store = access_.is_store,
            .projected_extent = run_,
            .width = width,
            .limit = limit_,
            .reason = reason(chain, width, lanes)};
  }

 private:
  /// With every variable at 0, but `root` at `index`.
  int64_t value_at(const Expr& e, const Expr& root = 0, int64_t index = 0) const {
    Substitution point;
    for (const Expr& symbol : symbols_of(e)) {
      if (!symbol.is_uniform()) point[symbol] = symbol == root ? index : 0;
    }
    return guards_.hint(substitute(e, point));
  }
  int64_t stride_along(const Expr& root) const {
    return value_at(access_.offset, root, 1) - value_at(access_.offset);
  }

  /// The gcd of `extent` with every period and boundary that `e` puts on a root.
  int64_t unbroken_length(const Expr& e, const Expr& root, int64_t extent) const {
    for (const Expr& part : parts_of(e)) {
      if (extent > 1 && part != root && depends_on(part, root)) extent = unbroken_by(part, root, extent);
    }
    return extent;
  }

  int64_t unbroken_by(const Expr& e, const Expr& root, int64_t extent) const {
    const Expr& a = e.operands().front();
    const int64_t step = value_at(a, root, 1) - value_at(a);
    if (step == 0) return extent;
    const auto first_break = [&](int64_t distance) {
      return std::gcd(extent, distance / std::gcd(distance, step));
    };
    if (e.kind() == Kind::Div || e.kind() == Kind::Mod)
      return std::gcd(first_break(value_at(e.operands()[1])), first_break(value_at(a)));
    if (e.kind() == Kind::NonNegative) return first_break(step > 0 ? value_at(a) : value_at(a) + 1);
    return extent;
  }

  /// Walks outwards from the vectorized loop for as long as memory keeps up with it.
  void project(std::span<const layout::AxisId> chain) {
    for (const layout::AxisId root : chain) {
      const layout::Axis& axis = problem_.domain[root];
      const int64_t extent = guards_.hint(axis.extent);
      if (extent <= 1) continue;
      if (!first_root_) first_root_ = root;
      const auto gathered_along = [&](dataflow::ValueId index) {
        return (problem_.roots_of(index) & axis.roots) != 0;
      };
      gathered_ = std::ranges::any_of(problem_.flow.bounded_in(access_.offset), gathered_along);
      if (gathered_ || stride_along(axis.index) != run_) return;
      const int64_t in_memory = unbroken_length(access_.offset, axis.index, extent);
      const int64_t length = unbroken_length(access_.mask, axis.index, in_memory);
      cut_by_mask_ = length < in_memory;
      run_ *= length;
      inside_run_.push_back(root);
      if (length < extent) return;
    }
    covers_loop_ = true;
  }

  std::optional<int> innermost_dim_along(layout::AxisId root) const {
    const layout::LocalLayout layout = tensor_.layout(problem_.memory[access_.tensor].allocation);
    std::optional<int> best;
    for (int d = 0; d < tensor_.rank(); ++d) {
      if (!depends_on(access_.at[d], problem_.domain[root].index) ||
          guards_.hint(layout.dims[d].extent()) <= 1)
        continue;
      if (!best || std::abs(guards_.hint(layout.strides[d])) < std::abs(guards_.hint(layout.strides[*best])))
        best = d;
    }
    return best;
  }

  std::string run_ends() const {
    const auto dim = innermost_dim_along(inside_run_.back());
    const int64_t held = dim ? guards_.hint(tensor_.layout().dims[*dim].extent()) : 0;
    if (held != run_) {
      return fmt::format(
          "Memory follows the loops for runs of only {} elements; a multiple of {} would allow {}.", run_,
          limit_, limit_);
    }
    std::vector<std::string> axes;
    int64_t devices = 1;
    const layout::LocalLayout layout = tensor_.layout();
    for (const layout::Cut& cut : layout.sharding.dims[*dim]) {
      const layout::MeshAxis& axis = tensor_.sharding->mesh->axes[cut.axis];
      axes.push_back(fmt::format("{}={}", axis.name, axis.size));
      devices *= axis.size;
    }
    const std::string share = axes.empty()
                                  ? ""
                                  : fmt::format(" per device ({} over {})", guards_.hint(tensor_.shape[*dim]),
                                                fmt::join(axes, ", "));
    return fmt::format(
        "Dim {} has {} elements{} and is not followed in memory by the next loop; a multiple of {} would "
        "allow {}.",
        *dim, held, share, limit_ * devices, limit_);
  }

  std::optional<std::string> misalignment(int64_t wanted) const {
    const int64_t bytes = size_of(access_.dtype);
    for (layout::AxisId root = 0; root < problem_.domain.root_count(); ++root) {
      const layout::Axis& axis = problem_.domain[root];
      if (std::ranges::count(inside_run_, root) > 0 || guards_.hint(axis.extent) <= 1 ||
          stride_along(axis.index) % wanted == 0)
        continue;
      const auto dim = innermost_dim_along(root);
      return fmt::format(
          "{} steps by {} elements, so not every run is aligned; a stride that is a multiple of {} would "
          "allow {}.",
          dim ? fmt::format("Dim {}", *dim) : "An outer loop", stride_along(axis.index), limit_, limit_);
    }
    const int64_t start = guards_.hint(access_.address) + value_at(access_.offset) * bytes;
    if (start % (wanted * bytes) == 0) return std::nullopt;
    const int64_t boundary = limit_ * bytes;
    return fmt::format(
        "Pointer, slice and shard offsets together put its first element {} bytes past a {}-byte boundary; "
        "aligning it would allow {}.",
        (start % boundary + boundary) % boundary, boundary, limit_);
  }

  std::string reason(std::span<const layout::AxisId> chain, int width, int64_t lanes) const {
    if (width == limit_)
      return fmt::format("{} bytes is the widest access of this target.", limit_ * size_of(access_.dtype));
    if (chain.empty() || !first_root_) return "No loop with more than one element is vectorized.";
    if (access_.is_store && problem_.stores[access_.store].role == dataflow::Member::Role::Scatter)
      return "Elements are added atomically, one at a time.";
    if (inside_run_.empty()) {
      const int64_t stride = stride_along(problem_.domain[*first_root_].index);
      if (gathered_) return "Each lane gathers through an index of its own.";
      if (stride == 0) return "It is broadcast along the vectorized loop, so lanes share an element.";
      return fmt::format(
          "The vectorized loop steps through it by {} elements; a stride of 1 would allow up to {}.", stride,
          limit_);
    }
    const int64_t wanted = int64_t{2} * width;
    if (run_ % wanted != 0 && cut_by_mask_) {
      return fmt::format(
          "A pad or cat boundary leaves runs of {} elements; boundaries at multiples of {} would allow {}.",
          run_, limit_, limit_);
    }
    if (run_ % wanted != 0 && !covers_loop_) return run_ends();
    if (const auto text = misalignment(wanted)) return *text;
    if (run_ % wanted != 0) {
      return fmt::format("The vectorized loop has {} elements; a multiple of {} would allow {}.", run_,
                         limit_, limit_);
    }
    if (width == lanes)
      return fmt::format("Each thread owns {} elements, as its schedule or the kernel's wider types have it.",
                         lanes);
    return fmt::format(
        "The loops are split or peeled at points that are not aligned multiples of {} elements in it.",
        wanted);
  }

  const dataflow::KernelProblem& problem_;
  const Guards& guards_;
  const dataflow::Access& access_;
  const ir::Tensor& tensor_;
  int limit_;
  int64_t run_ = 1;
  std::optional<layout::AxisId> first_root_;
  std::vector<layout::AxisId> inside_run_;
  bool gathered_ = false, cut_by_mask_ = false, covers_loop_ = false;
};

}  // namespace

AccessWidth explain_width(const dataflow::KernelContext& context, const dataflow::Access& access,
                          std::span<const layout::AxisId> chain, int width, int64_t lanes) {
  return WidthExplainer(context, access).explain(chain, width, lanes);
}

}  // namespace meshfuse::vectorize
