#include "sharding/propagate/cut_mapping.h"

#include <algorithm>

namespace meshfuse::sharding {

using layout::Cuts;
using LinkKind = ir::DimLink::Kind;

CutMapping::CutMapping(const ir::DimLink& link, const layout::Shape& operand, const layout::Shape& result,
                       const layout::Mesh* mesh, Guards& guards)
    : link_(&link), mesh_(mesh), guards_(&guards) {
  for (const int d : link.operand_dims) operand_.push_back(operand[d]);
  for (const int d : link.result_dims) result_.push_back(result[d]);
}

std::optional<std::vector<Cuts>> CutMapping::forward(std::span<const Cuts> operand_cuts) const {
  return map(operand_cuts, true);
}

std::optional<std::vector<Cuts>> CutMapping::backward(std::span<const Cuts> result_cuts) const {
  return map(result_cuts, false);
}

bool CutMapping::divides(const Expr& divisor, const Expr& e) const {
  return guards_->holds(eq(e % divisor, 0));
}

std::optional<std::vector<Cuts>> CutMapping::map(std::span<const Cuts> cuts, bool forward) const {
  const layout::Shape& to = forward ? result_ : operand_;
  const auto uncut = [](const Cuts& dim) { return dim.empty(); };
  if (std::ranges::all_of(cuts, uncut)) return std::vector<Cuts>(to.size());
  if (to.empty() || guards_->holds(either(eq(product(operand_), 0), eq(product(result_), 0))))
    return std::nullopt;
  if (link_->kind == LinkKind::Resized && link_->step == 1 && link_->offset == 0 && operand_ == result_) {
    return std::vector(cuts.begin(), cuts.end());
  }
  // Plain chunks are the best answer. A window comes next, as it keeps a piece one range.
  std::optional<std::vector<Cuts>> mapped = map_digits(cuts, forward);
  if (mapped && std::ranges::all_of(*mapped, layout::gives_intervals)) return mapped;
  if (!layout::gives_intervals(cuts.front()) || !std::ranges::all_of(cuts.subspan(1), uncut)) return mapped;
  const std::optional<Cuts> windowed = map_window(cuts.front(), forward);
  if (!windowed) return mapped;
  std::vector<Cuts> result(to.size());
  result.front() = *windowed;
  return result;
}

// For a dim of 24 and axes of 2, `[a, cyclic(b, 3)]` has the digits `i / 12 % 2` for a and `i / 3 % 2` for b.
// In `[cyclic(a, 3), b]`, b cuts the 12 indices that a leaves into chunks of 6, which span 12 of the dim.
std::optional<CutMapping::Digits> CutMapping::digits_of(const Cuts& cuts, Expr extent) const {
  if (layout::has_window(cuts)) return std::nullopt;
  Digits digits;
  std::vector<Expr> blocks;
  for (const layout::Cut& cut : cuts) {
    const int64_t devices = size(cut.axis);
    const bool cyclic = cut.cyclic_block() != 0;
    // A lone cut is a digit even when its parts are uneven; nested ones are not.
    if (cuts.size() > 1 && !divides(cyclic ? cut.cyclic_block() * devices : devices, extent))
      return std::nullopt;
    const Expr block = cyclic ? cut.cyclic_block() : ceil_div(extent, devices);
    // The block is in the index that earlier cuts leave, which lacks their digits.
    Expr stride = block;
    for (size_t i = digits.size(); i-- > 0;) {
      if (divides(stride * devices, blocks[i])) continue;
      if (!divides(blocks[i], stride)) return std::nullopt;
      stride = stride * size(digits[i].axis);
    }
    digits.push_back({cut.axis, stride});
    blocks.push_back(block);
    extent = extent / devices;
  }
  return digits;
}

std::optional<Cuts> CutMapping::cuts_of(Digits digits, Expr extent) const {
  std::ranges::stable_sort(
      digits, [&](const Digit& a, const Digit& b) { return guards_->holds(lt(b.stride, a.stride)); });
  Cuts cuts;
  bool even = true;
  for (size_t i = 0; i < digits.size(); ++i) {
    const auto& [axis, stride] = digits[i];
    if (i > 0 && !divides(stride * size(axis), digits[i - 1].stride)) return std::nullopt;
    const bool chunks = even && guards_->holds(eq(stride, ceil_div(extent, size(axis))));
    cuts.emplace_back(axis, chunks ? 0 : stride);
    even = even && i + 1 < digits.size() && divides(stride * size(axis), extent);
    extent = extent / size(axis);
  }
  return cuts;
}

std::optional<std::vector<Cuts>> CutMapping::map_digits(std::span<const Cuts> cuts, bool forward) const {
  const layout::Shape& from = forward ? operand_ : result_;
  const layout::Shape& to = forward ? result_ : operand_;
  const auto inside = [](const layout::Shape& shape, size_t d) {
    return product(std::span(shape).subspan(d + 1));
  };
  std::vector<Digits> placed(to.size());
  for (size_t d = 0; d < from.size(); ++d) {
    const std::optional<Digits> digits = digits_of(cuts[d], from[d]);
    if (!digits) return std::nullopt;
    for (const auto& [axis, stride] : *digits) {
      if (link_->kind == LinkKind::Resized) {
        if (link_->step < 0) return std::nullopt;  // a digit only counts upwards
        const Expr in_operand = forward ? stride : stride * link_->step;
        if (!divides(link_->step, in_operand)) return std::nullopt;
        if (!guards_->holds(lt(link_->offset % (in_operand * size(axis)), link_->step))) return std::nullopt;
        placed.front().push_back({axis, forward ? stride / link_->step : in_operand});
        continue;
      }
      // A digit of an inner dim is one of the row-major position only if its rounds fill that dim.
      if (d > 0 && !divides(stride * size(axis), from[d])) return std::nullopt;
      const Expr flat = stride * inside(from, d);
      size_t home = 0;
      while (!divides(inside(to, home), flat)) ++home;
      const Expr in_dim = flat / inside(to, home);
      if (home > 0 && !divides(in_dim * size(axis), to[home])) return std::nullopt;
      placed[home].push_back({axis, in_dim});
    }
  }
  std::vector<Cuts> result;
  for (size_t d = 0; d < to.size(); ++d) {
    std::optional<Cuts> dim = cuts_of(std::move(placed[d]), to[d]);
    if (!dim) return std::nullopt;
    result.push_back(std::move(*dim));
  }
  return result;
}

std::optional<Cuts> CutMapping::map_window(const Cuts& cuts, bool forward) const {
  const layout::Shape& from = forward ? operand_ : result_;
  const layout::Shape& to = forward ? result_ : operand_;
  layout::Window window =
      layout::has_window(cuts) ? *cuts.front().window() : layout::Window{.extent = from.front()};
  if (link_->kind == LinkKind::Regrouped) {
    if (window.step != 1) return std::nullopt;
    const Expr from_row = product(std::span(from).subspan(1));
    const Expr to_row = product(std::span(to).subspan(1));
    // Whole chunks may be whole rows where single indices are not.
    const int64_t parts = layout::part_count(mesh_, cuts);
    if (!divides(to_row, window.scale * from_row) && divides(parts, window.extent)) {
      window.scale = window.scale * (window.extent / parts);
      window.extent = parts;
    }
    if (!divides(to_row, window.scale * from_row) || !divides(to_row, window.offset * from_row))
      return std::nullopt;
    window.scale = window.scale * from_row / to_row;
    window.offset = window.offset * from_row / to_row;
  } else if (forward) {
    window.offset = window.offset + link_->offset * window.step;
    window.step *= link_->step;
  } else {
    if (window.step % link_->step != 0) return std::nullopt;
    window.step /= link_->step;
    window.offset = window.offset - link_->offset * window.step;
  }
  // Some device must hold each index.
  const Expr last = to.front() - 1;
  const Expr lowest = window.step > 0 ? window.offset : window.index_of(last);
  if (!guards_->holds(both(le(0, lowest), lt(window.index_of(window.step > 0 ? last : 0), window.extent))))
    return std::nullopt;
  Cuts result = cuts;
  const bool whole =
      window.step == 1 && window.offset == 0 && window.scale == 1 && window.extent == to.front();
  result.front().kind = window;
  if (whole) result.front().kind = layout::Chunks{};
  return result;
}

}  // namespace meshfuse::sharding
