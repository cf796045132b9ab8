#include "meshfuse/piece.h"

#include <algorithm>
#include <cstring>

#include "compile/memory_view.h"
#include "layout/local_layout.h"
#include "support/check.h"
#include "support/integers.h"

namespace meshfuse {
namespace {

/// Calls `visit(global position, local position, count)` for each run of the piece, in row-major order.
template <typename Visit>
void for_each_held_run(const Piece& piece, const Visit& visit) {
  if (std::ranges::count(piece.shape, 0) != 0) return;
  if (piece.shape.empty()) return visit(0, 0, 1);
  int64_t local = 0;
  const auto walk = [&](const auto& self, size_t dim, int64_t outer) -> void {
    const int64_t start = outer * piece.global_shape[dim];
    for (const auto& [begin, end] : piece.indices[dim]) {
      if (dim + 1 == piece.shape.size()) {
        visit(start + begin, local, end - begin);
        local += end - begin;
        continue;
      }
      for (int64_t index = begin; index < end; ++index) self(self, dim + 1, start + index);
    }
  };
  walk(walk, 0, 0);
}

/// Calls `visit(position in shape, position in stored_shape)` for each element, both row-major.
template <typename Visit>
void for_each_stored_element(const Piece& piece, int64_t count, const Visit& visit) {
  struct Place {
    int64_t index, extent;
  };
  std::vector<Place> places;
  for (int64_t position = 0; position < count; ++position) {
    places.resize(piece.shape.size());
    int64_t rest = position;
    for (size_t dim = places.size(); dim-- > 0; rest /= piece.shape[dim])
      places[dim] = {rest % piece.shape[dim], piece.shape[dim]};
    for (const layout::DomainStep& step : piece.allocation->steps) {
      const auto split = [&](Place whole) {
        const int64_t other = divided_up(whole.extent, step.factor);
        const auto [outer, inner] = step.kind == layout::DomainStep::Kind::Split
                                        ? std::pair(other, step.factor)
                                        : std::pair(step.factor, other);
        return std::pair(Place{whole.index / inner, outer}, Place{whole.index % inner, inner});
      };
      layout::apply_step(step, places, split, [](Place outer, Place inner) {
        return Place{outer.index * inner.extent + inner.index, outer.extent * inner.extent};
      });
    }
    int64_t stored = 0;
    for (const Place& place : places) stored = stored * place.extent + place.index;
    visit(position, stored);
  }
}

void check_host_tensor(const HostTensor& tensor, DType dtype, const std::vector<int64_t>& shape) {
  if (tensor.dtype != dtype || tensor.shape != shape ||
      std::ssize(tensor.bytes) != tensor.element_count() * size_of(dtype)) {
    fail("a host tensor's dtype or shape is not that of its piece");
  }
}

Number add_numbers(const Number& a, const Number& b) {
  if (const auto* real = std::get_if<double>(&a)) return *real + std::get<double>(b);
  const auto bits = [](const Number& n) {
    return std::visit([](auto v) { return static_cast<std::uint64_t>(v); }, n);
  };
  return static_cast<int64_t>(bits(a) + bits(b));
}

}  // namespace

HostTensor cut_piece(const HostTensor& whole, const Piece& piece) {
  if (!piece.held) fail("a rank outside the tensor's mesh has no piece of it");
  check_host_tensor(whole, piece.dtype, piece.global_shape);
  HostTensor result = HostTensor::zeros(piece.dtype, piece.shape);
  if (!piece.first_addend) return result;
  const int64_t size = size_of(piece.dtype);
  for_each_held_run(piece, [&](int64_t global, int64_t local, int64_t count) {
    std::memcpy(&result.bytes[local * size], &whole.bytes[global * size], count * size);
  });
  return result;
}

HostTensor to_allocation(HostTensor values, const Piece& piece) {
  check_host_tensor(values, piece.dtype, piece.shape);
  if (!piece.allocation) return values;
  HostTensor stored = HostTensor::zeros(piece.dtype, piece.stored_shape);
  const int64_t size = size_of(piece.dtype);
  for_each_stored_element(piece, values.element_count(), [&](int64_t from, int64_t to) {
    std::memcpy(&stored.bytes[to * size], &values.bytes[from * size], size);
  });
  return stored;
}

HostTensor from_allocation(HostTensor stored, const Piece& piece) {
  check_host_tensor(stored, piece.dtype, piece.stored_shape);
  if (!piece.allocation) return stored;
  HostTensor values = HostTensor::zeros(piece.dtype, piece.shape);
  const int64_t size = size_of(piece.dtype);
  for_each_stored_element(piece, values.element_count(), [&](int64_t to, int64_t from) {
    std::memcpy(&values.bytes[to * size], &stored.bytes[from * size], size);
  });
  return values;
}

HostTensor join_pieces(std::span<const Piece> pieces, std::span<const HostTensor> values) {
  if (pieces.empty() || pieces.size() != values.size()) fail("joining needs one value for each piece");
  HostTensor whole = HostTensor::zeros(pieces[0].dtype, pieces[0].global_shape);
  const int64_t size = size_of(whole.dtype);
  // Partial pieces add up unrounded.
  std::vector<std::optional<Number>> sums(pieces[0].placement.partial.empty() ? 0 : whole.element_count());
  for (size_t rank = 0; rank < pieces.size(); ++rank) {
    if (!pieces[rank].first_replica) continue;
    const HostTensor& value = values[rank];
    check_host_tensor(value, whole.dtype, pieces[rank].shape);
    for_each_held_run(pieces[rank], [&](int64_t global, int64_t local, int64_t count) {
      if (sums.empty()) {
        std::memcpy(&whole.bytes[global * size], &value.bytes[local * size], count * size);
        return;
      }
      for (int64_t i = 0; i < count; ++i) {
        auto& sum = sums[global + i];
        sum = sum ? add_numbers(*sum, value.get(local + i)) : value.get(local + i);
      }
    });
  }
  for (int64_t i = 0; i < std::ssize(sums); ++i) whole.set(i, sums[i].value_or(Number{}));
  return whole;
}

}  // namespace meshfuse
