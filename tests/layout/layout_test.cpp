#include <gmock/gmock.h>

#include "ir/dim_mapping.h"
#include "ir/printer.h"
#include "layout/domain.h"

namespace meshfuse::ir {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::shared_ptr<layout::Mesh> two_by_two() {
  auto mesh = std::make_shared<layout::Mesh>(layout::Mesh{.devices = {0, 1, 2, 3}});
  mesh->add_axis("cy", 2);
  mesh->add_axis("cx", 2);
  return mesh;
}

std::vector<std::vector<int64_t>> held_by_each_rank(int64_t extent, const std::vector<layout::Cut>& cuts) {
  const auto mesh = two_by_two();
  std::vector<std::vector<int64_t>> held(4);
  for (int rank = 0; rank < 4; ++rank) {
    const layout::LocalDim dim =
        layout::local_layout({extent}, {mesh, {cuts}}, {}, std::vector<Expr>{rank / 2, rank % 2}).dims[0];
    for (int64_t local = 0; local < dim.extent().value(); ++local) {
      held[rank].push_back(dim.to_global(local).value());
      EXPECT_EQ(dim.to_local(held[rank].back()), local);
      EXPECT_EQ(dim.count_below(held[rank].back()), local);
    }
    for (int64_t global = 0; global < extent; ++global)
      EXPECT_EQ(dim.holds(global), std::ranges::count(held[rank], global));
  }
  return held;
}

TEST(LocalLayout, NestedChunksDependOnTheOuterCoordinate) {
  EXPECT_THAT(held_by_each_rank(5, {{0}, {1}}),
              ElementsAre(ElementsAre(0, 1), ElementsAre(2), ElementsAre(3), ElementsAre(4)));
  EXPECT_THAT(held_by_each_rank(1, {{0}, {1}}),
              ElementsAre(ElementsAre(0), ElementsAre(), ElementsAre(), ElementsAre()));
}

TEST(LocalLayout, CyclicBlocksInsideAChunk) {
  EXPECT_THAT(held_by_each_rank(11, {{0}, {1, 2}}), ElementsAre(ElementsAre(0, 1, 4, 5), ElementsAre(2, 3),
                                                                ElementsAre(6, 7, 10), ElementsAre(8, 9)));
}

TEST(LocalLayout, ADimWhollyAcrossDevicesHasOneElementAndTakesNoMemory) {
  const layout::LocalLayout layout = layout::local_layout(
      {3, 128, 10, 10, 2}, {two_by_two(), {{}, {}, {}, {{1}}, {{0}}}}, {.order = {2, 0, 1, 3, 4}});
  EXPECT_THAT(layout.extents(), ElementsAre(3, 128, 10, 5, 1));
  EXPECT_THAT(layout.strides, ElementsAre(640, 5, 1920, 1, 1));
}

TEST(DimMapping, AReshapeLinksOnlyTheDimsThatItMixes) {
  const Expr b = Expr::parameter("b");
  Graph graph;
  const TensorId x = graph.add({.op = Input{}, .shape = {b, 1, 512}});
  const std::vector<DimLink> links =
      dim_links(graph, graph.add({.op = Reshape{}, .operands = {x}, .shape = {b, 8, 64}}), 0);
  ASSERT_EQ(links.size(), 3);
  EXPECT_EQ(links[0].kind, DimLink::Kind::Fixed);
  EXPECT_EQ(links[1].kind, DimLink::Kind::Same);
  EXPECT_EQ(links[2].kind, DimLink::Kind::Regrouped);
  EXPECT_THAT(links[2].result_dims, ElementsAre(1, 2));
}

/// Adds 1 for each time that the two loops reach an element of root 0.
void count_visits(const layout::Domain& domain, const std::vector<layout::AxisId>& loops,
                  std::vector<int>& visits) {
  const layout::LoopIndexing indexing = domain.index(loops);
  for (int64_t outer = 0; outer < domain[loops[0]].extent.value(); ++outer) {
    for (int64_t inner = 0; inner < domain[loops[1]].extent.value(); ++inner) {
      const Bindings point{{domain[loops[0]].index, outer}, {domain[loops[1]].index, inner}};
      if (evaluate(indexing.in_range(), point) != 0)
        ++visits.at(evaluate(indexing.resolve(domain[0].index), point));
    }
  }
}

TEST(Domain, EverySplitWithARemainderIsPredicated) {
  layout::Domain domain;
  const layout::SplitAxes six = domain.split(domain.add_root(11), 6);
  const layout::SplitAxes four = domain.split(six.inner, 4);
  std::vector<int> visits(11);
  count_visits(domain, {domain.merge(six.outer, four.outer), four.inner}, visits);
  EXPECT_THAT(visits, testing::Each(1));
}

TEST(Domain, VectorsAndEdgesOfAPeelCoverEachElementOnce) {
  for (int64_t head = 0; head < 4; ++head) {
    layout::Domain domain;
    const layout::PeeledAxes peeled = domain.peel(domain.add_root(22), head, 4);
    const layout::SplitAxes edge = domain.split(peeled.edge, 2);
    std::vector<int> visits(22);
    count_visits(domain, {peeled.vectors, peeled.lane}, visits);
    count_visits(domain, {edge.outer, edge.inner}, visits);
    EXPECT_THAT(visits, testing::Each(1)) << "head " << head;
  }
}

TEST(Printer, ShowsDeviceSplitsInTheAllocationDomain) {
  Graph graph;
  graph.add({.op = Input{},
             .dtype = DType::BF16,
             .shape = {3, 10},
             .sharding = layout::Sharding{two_by_two(), {{}, {{1}}}},
             .name = "y"});
  const Bindings call;
  const std::string text = DomainPrinter(graph, call).tensor_text(0, {.order = {1, 0}});
  EXPECT_THAT(text, HasSubstr("allocation domain: (ideviceIdx.cx2{2}, iS3{5}, iS0{3})"));
  EXPECT_THAT(text, HasSubstr("Outer split: iS1{10} by factor 2 -> ideviceIdx.cx2{2}, iS3{5}"));
}

}  // namespace
}  // namespace meshfuse::ir
