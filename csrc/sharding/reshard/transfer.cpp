// Where no collective of the library fits, a reshard is messages. Each device intersects its piece with those
// of the other sharding. For 10 elements that go from a mesh of 2 devices to another of 3:
//
//   source    0 1 2 3   4 | 5 6 7   8 9
//   target    0 1 2 3 | 4   5 6 7 | 8 9
//
// The second target device meets both source parts, and so receives [4] from one and [5, 6, 7] from the
// other. `parts_meeting` finds those parts, `shared_runs` the bytes, and `SenderChoice` which replica of a
// part sends.
#include "sharding/reshard/transfer.h"

#include <algorithm>

#include "layout/tiled_layout.h"
#include "meshfuse/interrupt.h"
#include "sharding/reshard/layout.h"
#include "sharding/reshard/sender_choice.h"
#include "sharding/reshard/shared_runs.h"
#include "support/check.h"

namespace meshfuse::sharding {
namespace {

using Kind = ir::CommunicationKind;

/// Listing this many takes about half a minute.
constexpr int64_t kMaxRunsInReshard = int64_t{1} << 24;

/// Visits a device of `end` for each part in `box`. Along partial axes it is level with `origin`.
template <typename Visit>
void for_each_part(const TransferEnd& end, const PartBox& box, const Coordinate& origin, const Visit& visit) {
  Coordinate coordinate(end.sharding.mesh->axes.size());
  for (const int axis : end.sharding.partial) coordinate[axis] = origin[axis];
  int64_t count = 1;
  for (const Interval& range : box) count *= range.max - range.min + 1;
  for (int64_t i = 0; i < count; ++i) {
    check_interrupt();
    int64_t rest = i;
    for (size_t d = box.size(); d-- > 0;) {
      const int64_t length = box[d].max - box[d].min + 1;
      end.select_part(end.sharding.dims[d], box[d].min + rest % length, coordinate);
      rest /= length;
    }
    visit(coordinate);
  }
}

void add_receives(const TransferEnd& source, const TransferEnd& target, int rank, const HomeNode& home,
                  int64_t element_size, Transfer& transfer) {
  const std::optional<Coordinate> own = target.coordinate_of(rank);
  const std::optional<PartBox> parts = own ? parts_meeting(target, *own, source) : std::nullopt;
  if (!own || !parts) return;
  for_each_part(source, *parts, *own, [&](const Coordinate& holder) {
    const std::vector<SelfCopy> runs = shared_runs(source, holder, target, *own, element_size);
    if (runs.empty()) return;
    const int sender = SenderChoice(source, holder, target, home).sender_for(rank).value_or(rank);
    for (const SelfCopy& run : runs) {
      if (sender == rank) {
        transfer.copies.push_back(run);
      } else {
        transfer.receives.push_back({sender, run.target_offset, run.bytes});
        transfer.bytes_received += run.bytes;
      }
    }
  });
}

void add_sends(const TransferEnd& source, const TransferEnd& target, int rank, const HomeNode& home,
               int64_t element_size, Transfer& transfer) {
  const std::optional<Coordinate> own = source.coordinate_of(rank);
  const std::optional<PartBox> parts = own ? parts_meeting(source, *own, target) : std::nullopt;
  if (!own || !parts) return;
  const SenderChoice choice(source, *own, target, home);
  const int64_t replicas = layout::part_count(target.sharding.mesh.get(), target.replicas);
  for_each_part(target, *parts, *own, [&](Coordinate needer) {
    const std::vector<SelfCopy> runs = shared_runs(source, *own, target, needer, element_size);
    for (int64_t i = 0; i < replicas && !runs.empty(); ++i) {
      target.select_part(target.replicas, i, needer);
      const int receiver = target.rank_at(needer);
      if (receiver == rank || choice.sender_for(receiver) != rank) continue;
      for (const SelfCopy& run : runs) transfer.sends.push_back({receiver, run.source_offset, run.bytes});
    }
  });
}

/// The cuts that `fine` has beyond `coarse`, in the order of the tiles that they make.
layout::Cuts cuts_beyond(const TransferEnd& fine, const TransferEnd& coarse) {
  layout::Cuts beyond;
  for (const int d : fine.order) {
    const layout::Cuts& cuts = fine.sharding.dims[d];
    beyond.insert(beyond.end(), cuts.begin() + std::ssize(coarse.sharding.dims[d]), cuts.end());
  }
  return beyond;
}

/// The groups of ranks that differ only along `axes`.
std::vector<std::vector<int>> groups_along(const TransferEnd& end, const layout::Cuts& axes) {
  const layout::Mesh* mesh = end.sharding.mesh.get();
  layout::Cuts others;
  for (int axis = 0; axis < std::ssize(mesh->axes); ++axis) {
    if (std::ranges::count(axes, axis, &layout::Cut::axis) == 0) others.emplace_back(axis);
  }
  std::vector<std::vector<int>> groups(layout::part_count(mesh, others));
  const int64_t size = layout::part_count(mesh, axes);
  Coordinate coordinate(mesh->axes.size());
  for (int64_t g = 0; g < std::ssize(groups); ++g) {
    end.select_part(others, g, coordinate);
    for (int64_t i = 0; i < size; ++i) {
      end.select_part(axes, i, coordinate);
      groups[g].push_back(end.rank_at(coordinate));
    }
  }
  return groups;
}

bool gathers_equal_pieces(const TransferEnd& source, const TransferEnd& target) {
  for (size_t d = 0; d < source.shape.size(); ++d) {
    const layout::Cuts& cuts = source.sharding.dims[d];
    if (cuts.size() == target.sharding.dims[d].size()) continue;
    if (layout::cuts_evenly(source.shape[d], source.sharding.mesh.get(), cuts) == 0) return false;
  }
  return true;
}

/// The groups of the library call that does the transfer, or none where it takes messages.
std::vector<std::vector<int>> collective_groups(Kind kind, const TransferEnd& source,
                                                const TransferEnd& target) {
  if (kind == Kind::ReduceScatter) return groups_along(source, cuts_beyond(target, source));
  if (kind == Kind::AllGather && gathers_equal_pieces(source, target)) {
    return groups_along(source, cuts_beyond(source, target));
  }
  if (kind == Kind::AllReduce) {
    layout::Cuts summed;
    for (const int axis : without(source.sharding.partial, target.sharding.partial))
      summed.emplace_back(axis);
    return groups_along(source, summed);
  }
  if (kind != Kind::Broadcast) return {};
  const bool one_mesh = source.sharding.mesh == target.sharding.mesh;
  if (!one_mesh && !target.coordinate_of(source.sharding.mesh->devices.front())) return {};
  std::vector<std::vector<int>> groups =
      groups_along(target, one_mesh ? cuts_beyond(source, target) : target.replicas);
  for (std::vector<int>& group : groups) {
    const auto root = std::ranges::find_if(group, [&](int rank) {
      const std::optional<Coordinate> coordinate = source.coordinate_of(rank);
      return coordinate && source.element_count(*coordinate) > 0;
    });
    if (root != group.end()) {
      std::rotate(group.begin(), root, root + 1);
    } else if (!one_mesh) {
      return {};
    }
  }
  return groups;
}

/// Dims that cannot be tiled are outermost, and cross in runs: one for each of the shortest cyclic blocks of
/// the innermost such dim, at each index of the others. This goes by global sizes, so all ranks refuse alike.
void refuse_too_many_runs(const ir::Graph& graph, ir::TensorId tensor, const TransferEnd& source,
                          const TransferEnd& target) {
  if (product(source.shape) == 0) return;
  int64_t runs = 0, outer_indices = 1;
  for (const int d : source.order) {
    if (layout::DimTiling::exists(source.sharding, target.sharding, d) &&
        layout::DimTiling::exists(target.sharding, source.sharding, d))
      continue;
    const int64_t extent = source.shape[d].value();
    int64_t block = extent;
    for (const TransferEnd* end : {&source, &target}) {
      for (const layout::Cut& cut : end->sharding.dims[d]) {
        if (cut.cyclic_block() != 0) block = std::min(block, cut.cyclic_block().value());
      }
    }
    runs = outer_indices * ((extent + block - 1) / block);
    outer_indices *= extent;
  }
  if (runs <= kMaxRunsInReshard) return;
  fail("{}",
       ir::located(graph[tensor].origin,
                   fmt::format("the reshard of {} from {} to {} takes up to {} separate runs, and the limit "
                               "is {}; use larger cyclic blocks, or reshard by way of plain chunks",
                               graph.label(tensor), to_string(source.sharding), to_string(target.sharding),
                               runs, kMaxRunsInReshard)));
}

void add_collective(const TransferEnd& source, const TransferEnd& target, int rank, Collective collective,
                    Transfer& transfer) {
  if (const std::optional<Coordinate> own = target.coordinate_of(rank)) {
    const auto group = std::ranges::find_if(collective.groups, [&](const std::vector<int>& ranks) {
      return std::ranges::count(ranks, rank) > 0;
    });
    collective.own_group = static_cast<int>(group - collective.groups.begin());
    collective.count = (transfer.kind == Kind::AllGather ? source : target).element_count(*own);
    const int64_t bytes = collective.count * size_of(collective.dtype);
    const int64_t size = std::ssize(*group);
    if (transfer.kind == Kind::Broadcast) {
      transfer.bytes_received = group->front() == rank ? 0 : bytes;
    } else {
      transfer.bytes_received =
          transfer.kind == Kind::AllReduce ? 2 * bytes * (size - 1) / size : bytes * (size - 1);
    }
  }
  transfer.collective = std::move(collective);
}

}  // namespace

Transfer plan_transfer(const ir::Graph& graph, ir::TensorId tensor,
                       const layout::Allocation& source_allocation,
                       const layout::Allocation& target_allocation, const Bindings& sizes, int rank,
                       const NodeOfRank& node_of) {
  const ir::Tensor& result = graph[tensor];
  const ir::Tensor& operand = graph[result.operands.front()];
  const TransferEnd source(operand, source_allocation, sharding_of(result), sizes);
  const TransferEnd target(result, target_allocation, sharding_of(operand), sizes);
  MESHFUSE_ASSERT(source.order == target.order);

  Transfer transfer{.kind = std::get<ir::Communicate>(result.op).kind};
  if (auto groups = collective_groups(transfer.kind, source, target); !groups.empty()) {
    add_collective(source, target, rank, {.groups = std::move(groups), .dtype = result.dtype}, transfer);
    return transfer;
  }
  refuse_too_many_runs(graph, tensor, source, target);
  HomeNode home{.node_of = node_of};
  if (node_of) {
    home.node = node_of(rank);
    for (const int receiver : target.sharding.mesh->devices) {
      if (node_of(receiver) == home.node) home.receivers.push_back(receiver);
    }
    std::ranges::sort(home.receivers);
  }
  add_receives(source, target, rank, home, size_of(result.dtype), transfer);
  add_sends(source, target, rank, home, size_of(result.dtype), transfer);
  return transfer;
}

}  // namespace meshfuse::sharding
