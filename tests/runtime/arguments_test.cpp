#include <functional>
#include <random>
#include <set>

#include "compile/memory_view.h"
#include "meshfuse/ops.h"
#include "runtime/fixtures.h"

namespace meshfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct EditableCall {
  std::vector<float> memory = std::vector<float>(256);
  DeviceTensors inputs{{"x", {&memory[0], DType::F32, {3, 4}}}, {"z", {&memory[64], DType::F32, {3, 4}}}};
  DeviceTensors outputs{{"y", {&memory[128], DType::F32, {3, 4}}}, {"w", {&memory[192], DType::F32, {3, 4}}}};
  RunOptions options;
};

TEST(Arguments, EachMistakeIsNamed) {
  const Executor executor(read_program(R"(
t = dim(3)
k = scalar(1)
x = input(f32, [t, 4])
z = input(f32, [t, 4])
y = x + z * k
w = x - z
output(y)
output(w)
)"),
                          emulator());
  using C = EditableCall;
  const std::vector<std::pair<const char*, void (*)(C&)>> cases{
      {"input 'z' is missing", [](C& c) { c.inputs.erase("z"); }},
      {"output 'w' is missing", [](C& c) { c.outputs.erase("w"); }},
      {"no input named 'q'; its inputs are [x, z]", [](C& c) { c.inputs["q"] = c.inputs["x"]; }},
      {"input 'x' must be f32, but is i32", [](C& c) { c.inputs["x"].dtype = DType::I32; }},
      {"output 'y' is on cuda:1", [](C& c) { c.outputs["y"].device = {kDLCUDA, 1}; }},
      {"input 'x' must have 2 dims, but has 1", [](C& c) { c.inputs["x"].shape = {12}; }},
      {"input 'z' has the shape [2, 4], but rank 0 must hold [3, 4]",
       [](C& c) { c.inputs["z"].shape[0] = 2; }},
      {"output 'y' has the shape [3, 5]", [](C& c) { c.outputs["y"].shape[1] = 5; }},
      {"global shape [t = 2, 4]", [](C& c) { c.options.sizes["t"] = 2; }},
      {"input 'x' has the negative extent", [](C& c) { c.inputs["x"].shape[1] = -4; }},
      {"size 't' must not be negative", [](C& c) { c.options.sizes["t"] = -1; }},
      {"no dim named 'u'", [](C& c) { c.options.sizes["u"] = 1; }},
      {"the size of x overflows", [](C& c) { c.options.sizes["t"] = std::int64_t{1} << 61; }},
      {"input 'x': a stride of", [](C& c) { c.inputs["x"].strides = {std::int64_t{1} << 61, 1}; }},
      {"no scalar named 'j'", [](C& c) { c.options.scalars["j"] = 1; }},
      {"scalar 'k' is i64, so it cannot be 0.5", [](C& c) { c.options.scalars["k"] = 0.5; }},
      {"input 'x' has elements, but its data is null", [](C& c) { c.inputs["x"].data = nullptr; }},
      {"must be aligned to 4 bytes",
       [](C& c) { c.inputs["x"].data = reinterpret_cast<char*>(&c.memory[0]) + 2; }},
      {"output 'y' cannot be written to the given view, whose elements overlap",
       [](C& c) { c.outputs["y"].strides = {3, 1}; }},
      {"output 'y' overlaps input 'z'", [](C& c) { c.outputs["y"].data = &c.memory[75]; }},
      {"output 'w' overlaps output 'y'", [](C& c) { c.outputs["w"].data = &c.memory[120]; }},
      {"no error", [](C& c) { c.outputs["y"].data = &c.memory[76]; }},
      {"no error", [](C& c) { c.inputs["z"] = c.inputs["x"]; }},
      {"no error",
       [](C& c) {  // column slices of one matrix
         c.outputs["y"].strides = c.outputs["w"].strides = {8, 1};
         c.outputs["w"].data = &c.memory[132];
       }},
  };
  for (const auto& [message, edit] : cases) {
    EditableCall call;
    executor.run_into(call.inputs, call.outputs);  // so that a warm call is what must notice
    edit(call);
    EXPECT_THAT(error_of([&] { executor.run_into(call.inputs, call.outputs, call.options); }),
                HasSubstr(message));
  }
  EditableCall call;
  EXPECT_THAT(error_of([&] { executor.run({{"x", call.inputs["x"]}, {"x", call.inputs["x"]}}); }),
              HasSubstr("input 'x' is given twice"));
}

TEST(Arguments, AByteOffsetAndNullStridesAreHonoured) {
  const Executor executor(read_program("x = input(f32, [3])\ny = -x\noutput(y)"), emulator());
  std::vector<float> memory{1, 2, 3, 4};
  const DeviceTensor view{memory.data(), DType::F32, {3}};
  DLTensor x = view;
  x.byte_offset = 4;
  EXPECT_THAT(values_of(executor.device(), executor.run({{"x", x}}).at("y")), ElementsAre(-2, -3, -4));
}

TEST(Arguments, SizesComeFromUnshardedDimsAndNeverFromShards) {
  Fusion fusion;
  const Mesh mesh = fusion.mesh({{"d", 2}});
  const Size t = fusion.dim("t"), h = fusion.dim("h");
  fusion.output("y", -fusion.input("x", DType::F32, {t, h * 2 + 1}, {.shard = {mesh["d"], replicated}}));
  const Executor executor(fusion, connect_in_process(2, {.device = emulator()})[1]);
  const DeviceTensor x{nullptr, DType::F32, {2, 7}};
  EXPECT_THAT(error_of([&] { executor.layout({{"x", x}}); }), HasSubstr("size 't' must be given"));
  const CallLayout layout = executor.layout({{"x", x}}, {}, {.sizes = {{"t", 5}}});
  EXPECT_EQ(layout.sizes, (SizeValues{{"h", 3}, {"t", 5}}));
  EXPECT_THAT(layout.outputs.at("y").shape, ElementsAre(2, 7));
}

TEST(Arguments, DimsThatAnOpNeedsEqualFollowEachOther) {
  const Executor executor(
      read_program("a = dim(4)\nb = dim(4)\nx = input(f32, [a])\nz = input(f32, [b])\ny = x + z\noutput(y)"),
      emulator());
  const DeviceTensor five{nullptr, DType::F32, {5}};
  const DeviceTensors inputs{{"x", five}, {"z", five}};
  EXPECT_EQ(executor.layout(inputs).sizes, (SizeValues{{"a", 5}, {"b", 5}}));
  EXPECT_THAT(error_of([&] { executor.layout(inputs, {}, {.sizes = {{"a", 5}, {"b", 6}}}); }),
              HasSubstr("<program>:5:"));
}

TEST(Arguments, OneOfTwoEqualDimsServesEveryCallThatTakesSizes) {
  for (const std::string dims : {"a = dim()\nb = dim()\n", "a = dim(4)\nb = dim(4)\n"}) {
    const Fusion fusion =
        read_program(dims + "x = input(f32, [a])\nz = input(f32, [b])\ny = x + z\noutput(y)");
    const Executor executor(fusion, emulator());
    for (const char* name : {"a", "b"}) {
      const SizeValues sizes{{name, 7}};
      const std::vector<std::int64_t> shape{7};
      EXPECT_EQ(fusion.outputs()[0].shape[0].evaluate(sizes), 7);
      EXPECT_EQ(executor.planner().output_piece("y", 0, sizes).shape, shape);
      EXPECT_EQ(executor.scatter(random_inputs(fusion, 0, {.sizes = sizes}), sizes).at("z").shape, shape);
    }
  }
}

TEST(Arguments, TheWorldMustBeLargeEnough) {
  const Fusion fusion = read_program("m = mesh(d=2)\nx = input(f32, [4], shard=[d])\ny = -x\noutput(y)");
  EXPECT_THAT(error_of([&] { Executor(fusion, emulator()); }), HasSubstr("runs on 2 ranks"));
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(3);
  const auto below = [&](int n) { return static_cast<std::int64_t>(random() % n); };
  const auto bytes_of = [](const compile::MemoryView& view, std::int64_t start) {
    std::set<std::int64_t> bytes;
    for (std::int64_t i = 0; i < view.element_count() * view.element_bytes; ++i) {
      const std::int64_t element = i / view.element_bytes, columns = view.extents[1];
      bytes.insert(start + i % view.element_bytes +
                   (element / columns * view.strides[0] + element % columns * view.strides[1]) *
                       view.element_bytes);
    }
    return bytes;
  };
  int proven_apart = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const std::int64_t pitch = below(25) - 12, distance = 2 * (below(20) - 10);
    const std::vector<std::int64_t> extents{1 + below(4), 1 + below(4), 1 + below(4), 1 + below(4)},
        strides{pitch, below(5) - 2, pitch * (1 + below(2)), below(5) - 2};
    const compile::MemoryView a{std::span(extents).first(2), std::span(strides).first(2), 4};
    const compile::MemoryView b{std::span(extents).last(2), std::span(strides).last(2), 2};
    const std::set<std::int64_t> of_a = bytes_of(a, 0);
    ASSERT_EQ(a.overlaps_itself(), std::ssize(of_a) < a.element_count() * 4);
    ASSERT_EQ(a.span().begin, *of_a.begin());
    ASSERT_EQ(a.span().end, *of_a.rbegin() + 1);
    if (!compile::interleave_without_overlap(a, b, distance)) continue;
    ++proven_apart;
    for (const std::int64_t byte : bytes_of(b, distance)) ASSERT_FALSE(of_a.contains(byte));
  }
  EXPECT_GT(proven_apart, 1000);
}

}  // namespace
}  // namespace meshfuse
