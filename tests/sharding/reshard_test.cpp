#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "ir/printer.h"
#include "sharding/interpreter.h"
#include "sharding/propagate/propagation.h"
#include "sharding/reshard/wire_layout.h"

namespace meshfuse::sharding_tests {
namespace {

using Kind = ir::CommunicationKind;

/// A program of one reshard, and its propagation.
struct OneReshard {
  OneReshard(const layout::Shape& shape, const layout::Sharding& from, const layout::Sharding& to,
             Bindings given = {})
      : sizes(std::move(given)) {
    program.meshes = {from.mesh};
    if (to.mesh != from.mesh) program.meshes.push_back(to.mesh);
    for (const auto& [symbol, value] : sizes) program.dims.push_back({symbol.name(), symbol, value});
    program.add({.op = ir::Input{}, .dtype = DType::F64, .shape = shape, .sharding = from});
    program.add({.op = ir::Reshard{}, .operands = {0}, .dtype = DType::F64, .shape = shape, .sharding = to});
    program.inputs = {{"x", 0}};
    program.outputs = {{"y", 1}};
    Guards guards(sizes);
    distributed = sharding::propagate_shardings(program, true, guards);
    for (ir::TensorId id = 0; id < distributed.size(); ++id) {
      if (const auto* op = distributed[id].as<ir::Communicate>()) {
        kinds.push_back(op->kind);
        last = id;
      }
    }
  }

  sharding::Transfer transfer(int rank, const sharding::NodeOfRank& node_of = {}) const {
    const sharding::WireLayout wire = sharding::wire_layout(distributed, last, {});
    return sharding::plan_transfer(distributed, last, wire.source, wire.target, sizes, rank, node_of);
  }

  /// Simulates it, and expects each rank to receive the elements that it lacks and no others.
  std::vector<sharding::Transfer> expect_exact(const sharding::NodeOfRank& node_of = {}) const {
    const std::vector<sharding::Transfer> transfers =
        expect_same_outputs(program, distributed, sizes, node_of);
    EXPECT_LE(kinds.size(), 1);
    for (int rank = 0; rank < program.world_size(); ++rank) {
      const std::vector<Index> held = held_elements(program[0], rank, sizes);
      const auto lacks = [&](const Index& element) { return !std::ranges::binary_search(held, element); };
      EXPECT_EQ(transfers.empty() ? 0 : transfers[rank].bytes_received,
                8 * std::ranges::count_if(held_elements(program[1], rank, sizes), lacks))
          << "rank " << rank;
    }
    return transfers;
  }

  Bindings sizes;
  ir::Graph program, distributed;
  std::vector<Kind> kinds;
  ir::TensorId last = 0;
};

/// Every way to deal the three axes out to three dims, in any order, or leave them unused.
std::vector<layout::Sharding> all_shardings(const std::shared_ptr<const layout::Mesh>& mesh) {
  std::vector<layout::Sharding> all{layout::Sharding::replicated(mesh, 3)};
  for (int axis = 0; axis < 3; ++axis) {
    for (const layout::Sharding& fewer : std::vector(all)) {
      for (size_t d = 0; d < 3; ++d) {
        for (int64_t place = 0; place <= std::ssize(fewer.dims[d]); ++place) {
          std::vector<layout::Cut>& cuts = all.emplace_back(fewer).dims[d];
          cuts.insert(cuts.begin() + place, {axis});
        }
      }
    }
  }
  return all;
}

TEST(Reshard, EveryPairOnACubeReceivesExactlyWhatItLacks) {
  const std::vector<layout::Sharding> shardings = all_shardings(make_mesh({2, 2, 2}));
  ASSERT_EQ(shardings.size(), 106);
  for (const layout::Sharding& from : shardings) {
    for (const layout::Sharding& to : shardings) {
      const OneReshard reshard({64, 64, 64}, from, to);
      ASSERT_LE(reshard.kinds.size(), 1);
      for (int rank = 0; rank < 8; ++rank) {
        int64_t needed = 1;
        int64_t held = 1;
        for (size_t d = 0; d < 3; ++d) {
          const Index has = held_indices(reshard.program[0], d, rank, {});
          const Index needs = held_indices(reshard.program[1], d, rank, {});
          needed *= std::ssize(needs);
          held *= std::max<int64_t>(
              std::min(has.back(), needs.back()) - std::max(has.front(), needs.front()) + 1, 0);
        }
        const sharding::Transfer transfer =
            reshard.kinds.empty() ? sharding::Transfer{} : reshard.transfer(rank);
        ASSERT_EQ(transfer.bytes_received, 8 * (needed - held)) << to_string(from) << " to " << to_string(to);
        std::set<int> senders;
        for (const sharding::TransferRun& run : transfer.receives)
          ASSERT_TRUE(senders.insert(run.peer).second);
      }
    }
  }
}

TEST(Reshard, RandomLayoutsDeliverEveryPiece) {
  for (unsigned seed = 0; seed < 500 && !HasFailure(); ++seed) {
    Dice dice(seed);
    const auto mesh = dice.mesh();
    const auto other_mesh = dice.below(3) == 0 ? dice.mesh() : mesh;
    Bindings sizes;
    layout::Shape shape(dice.below(4));
    for (Expr& extent : shape) {
      const int64_t value =
          dice.below(2) == 0 ? dice.below(shape.size() == 1 ? 60 : 10) : 4 + 4 * dice.below(3);
      extent = dice.below(3) == 0 ? Expr::parameter("n") : value;
      if (!extent.constant()) sizes[extent] = value;
    }
    const bool partial = dice.below(4) == 0;
    const OneReshard reshard(shape, dice.sharding(mesh, shape.size(), partial),
                             dice.sharding(other_mesh, shape.size(), partial), sizes);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + math_text(reshard.distributed));
    const sharding::NodeOfRank node_of =
        dice.below(2) == 0 ? sharding::NodeOfRank() : [](int rank) { return rank / 3; };
    if (partial) {
      expect_same_outputs(reshard.program, reshard.distributed, sizes, node_of);
    } else {
      reshard.expect_exact(node_of);
    }
  }
}

TEST(Reshard, NamesThePattern) {
  const auto mesh = make_mesh({2, 2});
  const layout::Cut a{0};
  const layout::Cut b{1};
  const auto kinds = [](const layout::Shape& shape, const layout::Sharding& from,
                        const layout::Sharding& to) { return OneReshard(shape, from, to).kinds; };
  using Kinds = std::vector<Kind>;
  EXPECT_EQ(kinds({8, 8}, {mesh, {{a}, {}}}, {mesh, {{a}, {b}}}), Kinds{});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{a, b}, {}}}, {make_mesh({4}), {{a}, {}}}), Kinds{});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{{0, 4}}, {}}}, {mesh, {{a}, {}}}), Kinds{});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{a}, {b}}}, {mesh, {{}, {}}}), Kinds{Kind::AllGather});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{a}, {}}}, {mesh, {{}, {b}}}), Kinds{Kind::AllGather});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{a}, {b}}}, {mesh, {{a, b}, {}}}), Kinds{Kind::AllToAll});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{a}, {b}}}, {mesh, {{b}, {a}}}), Kinds{Kind::Exchange});
  EXPECT_EQ(kinds({1, 8}, {mesh, {{a}, {}}}, {mesh, {{}, {}}}), Kinds{Kind::Broadcast});
  EXPECT_EQ(kinds({8, 8}, {make_mesh({1}), {{}, {}}}, {mesh, {{}, {}}}), Kinds{Kind::Broadcast});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{}, {}}, {0, 1}}, {mesh, {{}, {}}}), Kinds{Kind::AllReduce});
  EXPECT_EQ(kinds({8, 8}, {mesh, {{}, {}}, {0, 1}}, {mesh, {{b}, {a}}}), Kinds{Kind::ReduceScatter});
  EXPECT_EQ(kinds({7, 8}, {mesh, {{}, {}}, {0}}, {mesh, {{a}, {}}}), Kinds{Kind::AllToAll});
}

TEST(Reshard, ReplicasShareTheSending) {
  const auto mesh = make_mesh({4, 4});
  const OneReshard reshard({16}, {mesh, {{{0}}}}, {mesh, {{{1}}}});
  for (const sharding::Transfer& transfer : reshard.expect_exact()) EXPECT_LE(transfer.sends.size(), 1);
}

TEST(Reshard, SendersAreOnTheReceiversNodeWhereOneIs) {
  const auto mesh = make_mesh({2, 4});
  const OneReshard reshard({16}, {mesh, {{{1}}}}, {mesh, {{{0}}}});
  const std::vector<sharding::Transfer> transfers = reshard.expect_exact([](int rank) { return rank / 4; });
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_FALSE(transfers[rank].receives.empty());
    for (const sharding::TransferRun& run : transfers[rank].receives) EXPECT_EQ(run.peer / 4, rank / 4);
  }
}

TEST(Reshard, TwoCyclicLayoutsTakeOneMessageAPair) {
  const auto mesh = make_mesh({4});
  const OneReshard reshard({301}, {mesh, {{{0, 2}}}}, {mesh, {{{0, 3}}}});
  for (const sharding::Transfer& transfer : reshard.expect_exact()) EXPECT_LE(transfer.receives.size(), 3);
}

TEST(Reshard, ADimThatCannotBeTiledTakesNoMoreMessagesForTheDimsBesideIt) {
  const auto mesh = make_mesh({2, 2});
  const auto messages = [&](int64_t rows) {
    const OneReshard reshard({rows, 50}, {mesh, {{}, {{0}, {1, 3}}}}, {mesh, {{}, {{1, 2}, {0, 1}}}});
    return reshard.expect_exact()[0].receives.size();
  };
  EXPECT_GT(messages(2), 3);
  EXPECT_EQ(messages(7), messages(2));
}

TEST(Reshard, MessagesPassTwoGibibytes) {
  const auto mesh = make_mesh({2});
  const sharding::Transfer transfer =
      OneReshard({1 << 17, 1 << 17}, {mesh, {{{0}}, {}}}, {mesh, {{}, {{0}}}}).transfer(0);
  ASSERT_EQ(transfer.receives.size(), 1);
  EXPECT_EQ(transfer.receives[0].offset, int64_t{1} << 35);
  EXPECT_EQ(transfer.receives[0].bytes, int64_t{1} << 35);
}

TEST(WireLayout, TilesOnlyWhereTheOrderScattersMessages) {
  const auto mesh = make_mesh({4});
  const OneReshard rows_to_columns({8, 64}, {mesh, {{{0}}, {}}}, {mesh, {{}, {{0}}}});
  const sharding::WireLayout row_major =
      sharding::wire_layout(rows_to_columns.distributed, rows_to_columns.last, {});
  EXPECT_TRUE(row_major.source.tiled_by);
  EXPECT_FALSE(row_major.target.tiled_by);
  const sharding::WireLayout column_major =
      sharding::wire_layout(rows_to_columns.distributed, rows_to_columns.last, std::vector{1, 0});
  EXPECT_FALSE(column_major.source.tiled_by);
  EXPECT_TRUE(column_major.target.tiled_by);
}

TEST(WireLayout, EvenTilesKeepVectorsContiguous) {
  const auto mesh = make_mesh({2, 4});
  const std::vector<std::vector<layout::Cut>> cuts{{}, {{0}}, {{1}}, {{1}, {0}}, {{0, 16}}, {{1, 8}}};
  const Expr row = Expr::variable("row", 6);
  const Expr lane = Expr::variable("lane", 8);
  for (const std::vector<layout::Cut>& own : cuts) {
    for (const std::vector<layout::Cut>& other : cuts) {
      const layout::LocalLayout layout = layout::local_layout(
          {6, 512}, {mesh, {{}, own}}, {.tiled_by = layout::Sharding{mesh, {{}, other}}});
      const Expr vector = Expr::variable("vector", layout.dims[1].extent() / 8);
      const Expr offset = layout.offset(std::vector{row, layout.dims[1].to_global(vector * 8 + lane)});
      EXPECT_FALSE(depends_on(offset - lane, lane)) << to_string(offset);
    }
  }
}

}  // namespace
}  // namespace meshfuse::sharding_tests
