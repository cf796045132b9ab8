#include <gmock/gmock.h>

#include "harness/single_kernel.h"
#include "lower/builder.h"
#include "meshfuse/error.h"

namespace meshfuse::lower {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

LinearRange tile_at_2_3(int64_t element_offset, const layout::Shape& extent) {
  const std::vector<Buffer> buffers{{.name = "a", .shape = {8, 8}, .element_offset = element_offset}};
  return AccessPointer(buffers, 0, DType::F32, {2, 3}, extent, AccessMask::Read).range(buffers);
}

TEST(AccessPointer, KeepsTheBuffersOwnOffset) {
  EXPECT_EQ(tile_at_2_3(0, {1}).start, 19);
  EXPECT_EQ(tile_at_2_3(5, {1}).start, 24);
}

TEST(AccessPointer, ATileSpansMoreThanItCounts) {
  EXPECT_EQ(tile_at_2_3(5, {4, 5}).count, 20);
  EXPECT_EQ(tile_at_2_3(5, {4, 5}).span, 29);
}

TEST(AccessPointer, RefusesAnotherType) {
  const std::vector<Buffer> buffers{{.name = "a", .dtype = DType::BF16, .shape = {8}}};
  EXPECT_THAT([&] { AccessPointer(buffers, 0, DType::I16, {0}, {1}, AccessMask::Read); },
              ThrowsMessage<InternalError>(HasSubstr("holds bf16")));
}

TEST(Legalization, LeavesNoNarrowFloatInAnyBufferPointerOrValue) {
  harness::SingleKernel program(R"(
x = input(bf16, [64, 64], order=[1, 0])
h = input(f16, [64, 64])
y = cast(cast(x * x, f16) + h, f8e4m3)
output(y, order=[0, 1]))");
  const Kernel kernel = program.lower();
  int narrow_moves = 0;
  walk(kernel.body, [&](const Statement& statement) {
    for (const AccessPointer* pointer : statement.pointers()) {
      EXPECT_EQ(pointer->dtype(), kernel.buffers[pointer->buffer()].dtype);
      EXPECT_THAT(pointer->dtype(), testing::AnyOf(DType::I16, DType::U8, DType::F32));
    }
    if (const auto* let = statement.as<Let>()) {
      EXPECT_THAT(kernel.value_types[let->value], testing::AnyOf(DType::I16, DType::U8, DType::F32));
    }
    narrow_moves += statement.as<Move>() != nullptr ? 1 : 0;
  });
  EXPECT_EQ(narrow_moves, 5);  // x in, through its tile and out; h in; y out
}

/// Writes and then reads shared buffers of 1024 f32, in the order given: 'A' writes a, 'a' reads it.
Kernel shared_traffic(std::string_view order) {
  Builder builder;
  for (const char* name : {"a", "b"})
    builder.kernel().add_buffer({.name = name, .space = schedule::MemorySpace::Shared, .shape = {1024}});
  const Expr thread = Expr::variable("thread", 1024);
  for (const char step : order) {
    const BufferRef buffer = std::tolower(step) - 'a';
    if (std::isupper(step) != 0) {
      builder.write(buffer, {thread}, builder.let(DType::F32, Literal{1.0}));
    } else {
      builder.read(buffer, {1023 - thread});
    }
  }
  return place_barriers(merge_shared_storage(std::move(builder.kernel())));
}

int64_t barriers_in(const Kernel& kernel) {
  return std::ranges::count_if(kernel.body,
                               [](const Statement& statement) { return statement.as<Barrier>() != nullptr; });
}

TEST(SharedStorage, BuffersThatAreLiveTogetherLieApartAndShareABarrier) {
  const Kernel kernel = shared_traffic("ABab");
  EXPECT_EQ(kernel.shared_bytes, 8192);
  EXPECT_EQ(kernel.buffers[0].element_offset + kernel.buffers[1].element_offset, 1024);
  EXPECT_EQ(barriers_in(kernel), 1);
}

TEST(SharedStorage, ReusingSpaceWaitsForItsLastReaders) {
  const Kernel kernel = shared_traffic("AaBb");
  EXPECT_EQ(kernel.shared_bytes, 4096);
  EXPECT_EQ(barriers_in(kernel), 3);
}

}  // namespace
}  // namespace meshfuse::lower
