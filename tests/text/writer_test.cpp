#include "text/writer.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <limits>

#include "meshfuse/ops.h"
#include "meshfuse/program_text.h"
#include "meshfuse/reference.h"
#include "ops/fusion_access.h"

namespace meshfuse {
namespace {

using testing::HasSubstr;

void expect_round_trip(const Fusion& fusion) {
  const std::string text = write_program(fusion);
  const Fusion again = read_program(text);
  EXPECT_EQ(write_program(again), text);
  EXPECT_EQ(again.default_sizes(), fusion.default_sizes());
  EXPECT_EQ(again.default_scalars(), fusion.default_scalars());
  EXPECT_EQ(again.world_size(), fusion.world_size());
}

TEST(Writer, WritesEveryOptionBack) {
  const std::string text = R"(m = mesh(a=2, b=2, devices=[3, 1, 2, 0])
t = dim()
rate = scalar(1.0)
x = input(f32, [t, 8], shard=[[a, cyclic(b, 2)], None], strides=[9, 1], offset=3)
g = input(f32, [t, 8], partial=[b], mesh=m, order=[1, 0])
y = reshard(g, [a, None], partial=[b])
z = var(y, [0], keepdim=True, correction=0)
w = mul(x, rate)
w.outer_split(0, 4)
w.reorder([1, 0, 2])
w.parallelize(-1, vectorize)
output(z, shard=[None, b], order=[1, 0])
output(w, into=x)
)";
  EXPECT_EQ(write_program(read_program(text)), text);
}

TEST(Writer, KeepsAFalseThatIsNotTheDefault) {
  const std::string text = R"(x = input(f32, [4, 8])
least, places = topk(x, 2, -1, largest=False)
output(least)
)";
  EXPECT_EQ(write_program(read_program(text)), text);
}

TEST(Writer, KeepsAnyNamesAndValuesFromCpp) {
  Fusion f;
  const Mesh mesh = f.mesh({{"devices", 2}, {"two words", 1}}, {}, "f32");
  f.mesh({{"devices", 3}});
  const Size n = f.dim("sum", 12);
  const Tensor scale = f.scalar("a\"b\\c\n#", -0.0);
  const Tensor x = f.input("layer.0/größe\xFF", DType::F32, {n, smaller(n / 5, 7) + n % 5},
                           {.shard = {mesh["devices"], replicated}});
  const Tensor shifted = (x * scale + (n * n - 1) * 0.1).named("x y");
  f.output("v0", sum(clamp(shifted, -std::numeric_limits<double>::infinity(), 1e300), 1));
  f.output("sum", shifted);
  f.output("least", f.full(DType::I64, {}, std::numeric_limits<int64_t>::min()));
  f.output("True", f.number(true));
  expect_round_trip(f);

  const Fusion again = read_program(write_program(f));
  EXPECT_EQ(graph_of(again).meshes[0]->name, "f32");
  EXPECT_EQ(graph_of(again).meshes[0]->axes[1].name, "two words");
  EXPECT_EQ(graph_of(again)[graph_of(again).outputs[1].tensor].name, "x y");
  const HostTensors inputs = random_inputs(f);
  const HostTensors results = evaluate_reference(again, inputs);
  for (const auto& [name, value] : evaluate_reference(f, inputs))
    EXPECT_EQ(results.at(name).bytes, value.bytes) << name;
}

TEST(Writer, AReproHasTheFactsOfTheCall) {
  const Fusion fusion =
      read_program("t = dim(4)\ns = scalar(0.5)\nx = input(f32, [t, 8], order=[1, 0])\ny = x * s\noutput(y)");
  const std::string text =
      text::write_repro(fusion, {{{"t", 9}}, {{"s", int64_t{2}}}, {{"x", {{-16, 2}, 5}}}});
  EXPECT_THAT(text,
              HasSubstr("t = dim(9)\ns = scalar(2.0)\nx = input(f32, [t, 8], strides=[-16, 2], offset=5)\n"));
  expect_round_trip(read_program(text));
}

TEST(Writer, RoundTripsEveryExample) {
  int programs = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(MESHFUSE_SOURCE "/examples")) {
    if (entry.path().extension() != ".fusion") continue;
    SCOPED_TRACE(entry.path());
    expect_round_trip(read_program_file(entry.path()));
    ++programs;
  }
  EXPECT_GE(programs, 2);
}

}  // namespace
}  // namespace meshfuse
