#include <gmock/gmock.h>

#include <functional>

#include "meshfuse/program_text.h"

namespace meshfuse {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

std::string error_of(const std::string& text, const ScalarValues& defaults = {}) {
  try {
    read_program(text, {"f", defaults});
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::string repeated(const std::string& text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

TEST(Reader, NamesThePlaceAndTheCause) {
  const std::string head = "m = mesh(a=2, b=2)\nx = input(f32, [4, 6]) # größe\n";
  struct Case {
    const char *line, *place, *words;
  };
  for (const Case& c : {
           Case{"y = gleu(x)", "3:5", "did you mean 'gelu'"},
           {"y = cast(x, fp32)", "3:13", "did you mean 'f32'"},
           {"y = sum(x, keepdims=True)", "3:12", "did you mean 'keepdim'"},
           {"y = x << 1", "3:7", "use bitwise_left_shift("},
           {"y = x >> 1", "3:7", "use bitwise_right_shift("},
           {"y = x.sum()", "3:7", "write sum(x"},
           {"é = é", "3:5", "unknown name"},
           {"x = -x", "3:1", "bound already, on line 2"},
           {"a = -x", "3:1", "bound already, on line 1"},
           {"y = x(1)", "3:5", "cannot be called"},
           {"y = exp(x", "3:8", "never closed"},
           {"y = exp(x\noutput(y)", "4:1", "on line 3 is still open"},
           {"y = x x", "3:7", "end of the line"},
           {"y = x \xE2\x88\x92 1", "3:7", "U+2212"},
           {"y = x >= 0", "3:7", "use ge("},
           {"y = x == 0", "3:7", "use eq("},
           {"y = x @ x", "3:7", "use matmul("},
           {"y = x[0]", "3:6", "use slice"},
           {"y = x * 2 ** 63", "3:11", "64 bits"},
           {"y = input(f32, [4, 4], strides=[-2 ** 62, 1])", "3:5", "overflows"},
           {"y = x + 4k", "3:9", "not a number"},
           {"y = x + 99999999999999999999", "3:9", "64 bits"},
           {"y = softmax(x)", "3:5", "missing 'dim'"},
           {"y = exp(x, 1)", "3:12", "too many"},
           {"y = sum(x, 0, dim=1)", "3:15", "given twice"},
           {"y = reshape(x, [2.5])", "3:17", "got a float"},
           {"y = x + input(f32, [5], name='z')", "3:7", "[4, 6] and [5] do not broadcast"},
           {"y = input(f32, [4]) * 2", "3:5", "needs a name"},
           {"y = reshape(x, [5, 5])", "3:5", "24 elements"},
           {"y = reshape(x, [-1, 5])", "3:5", "24 elements"},
           {"y = input(f32, [4294967296, 4294967296])", "3:5", "overflows"},
           {"y = input(f32, [-1])", "3:5", "negative"},
           {"y = sum(x, 2)", "3:5", "dim 2 is out of range"},
           {"y = sum(x, [0, -2])", "3:5", "listed twice"},
           {"y = amax(slice(x, 0, 0, 0), 0)", "3:5", "empty"},
           {"y = mean(cast(x, i32))", "3:5", "floating"},
           {"y = -gt(x, 0)", "3:5", "bool"},
           {"y = bitwise_and(x, x)", "3:5", "integers"},
           {"y = cast(x, f8e4m3) + x", "3:21", "no common type"},
           {"y = full(u8, [1], 300)", "3:5", "does not fit"},
           {"y = permute(x, [0, 0])", "3:5", "once"},
           {"y = pad(x, 0, -3, -2)", "3:5", "remove more"},
           {"y = matmul(x, x)", "3:5", "[4, 6] and [4, 6]"},
           {"y = gather(x, 0, x)", "3:5", "integer index"},
           {"y = reshard(x, [a, a])", "3:5", "axis a is used twice"},
           {"y = reshard(x, [a, None], partial=[a])", "3:5", "axis a is used twice"},
           {"y = reshard(x, [a])", "3:5", "each of 2 dims"},
           {"n = mesh(c=2)\ny = reshard(x, [a, c])", "4:5", "another mesh"},
           {"n = mesh(c=2, devices=[1, 1])", "3:5", "rank 1 is listed twice"},
           {"n = mesh(c=2, devices=[0])", "3:5", "2 devices"},
           {"n = mesh(c=65536, d=65536)", "3:5", "limit"},
           {"output(x)\noutput(x)", "4:1", "already"},
           {"output(-x)", "3:1", "needs a name"},
           {"y = sum(x, 0)\noutput(y, into=x)", "4:1", "cannot overwrite"},
           {"y = -x\noutput(y, into=x, shard=[a, None])", "4:1", "sharding is that of input x"},
           {"x.parallelize(0, TIDx)", "3:3", "input"},
           {"y = -x\ny.merge(0)\ny.parallelize(1, TIDx)", "5:3", "out of range for 1 loops"},
           {"version(1)", "3:1", "first statement"},
           {"y = -x", "3:7", "no output"},
       }) {
    EXPECT_THAT(error_of(head + c.line),
                AllOf(StartsWith(std::string("f:") + c.place + ": error: "), HasSubstr(c.words)))
        << c.line;
  }
  EXPECT_THAT(error_of("# new\nversion(2)"), HasSubstr("2:1: error: this file is version 2"));
  EXPECT_THAT(error_of(std::string("\xFF\xFEx\0", 4)), HasSubstr("UTF-8"));
}

TEST(Reader, ReadsTheSameHoweverTheFileWasSaved) {
  const std::string clean =
      write_program(read_program("x = input(f32, [4, 1000])\ny = x * 0.5\noutput(y)\n"));
  for (const char* text : {
           "\xEF\xBB\xBFx = input(f32, [4, 1000])\r\ny = x * 0.5\r\noutput(y)",
           "x = input(f32, [4, 1000])\ry = x * 0.5\routput(y)\r",
           "version(1)\n\n\tx\t=\tinput(f32,[4,1_000,],)  # größe \xE9 (\n  y = x * \\\r\n .5\n\n\noutput(y) "
           "\n\n",
           "x = input(\n  f32,  # type\n  (0x4, 10 ** 3),\n)\ny = (x) * 5e-1\noutput(y, shard=None)",
       }) {
    EXPECT_EQ(write_program(read_program(text)), clean) << text;
  }
}

TEST(Reader, ArithmeticHasPythonsPrecedence) {
  const Fusion fusion = read_program(
      "t = dim(10)\nx = input(f32, [2 + 3 * 4, -7 // 2 * -1, 20 - 5 - 3, -2 ** 2 + 5, t % -4 + "
      "t])\noutput(x)");
  const InputDescription x = fusion.inputs()[0];
  std::vector<int64_t> shape;
  shape.reserve(x.shape.size());
  for (const Size& extent : x.shape) shape.push_back(extent.evaluate());
  EXPECT_THAT(shape, testing::ElementsAre(14, 4, 12, 1, 8));
}

TEST(Reader, PowersOfIntegersArePythons) {
  const Fusion fusion = read_program("a = scalar(2 ** -2)\nb = scalar(3 ** 39)\ny = a * b\noutput(y)");
  EXPECT_EQ(fusion.default_scalars(), (ScalarValues{{"a", 0.25}, {"b", int64_t{4052555153018976267}}}));
}

TEST(Reader, TakesEachLimitAndRefusesOneMore) {
  const auto numbered = [](const std::string& pattern, int64_t count) {
    std::string text;
    for (int64_t i = 0; i < count; ++i) {
      for (const char c : pattern) text += c == '?' ? std::to_string(i) : std::string(1, c);
    }
    return text;
  };
  const std::vector<std::pair<int64_t, std::function<std::string(int64_t)>>> limits{
      {200, [&](int64_t n) { return "z = " + numbered("(", n) + "x" + numbered(")", n); }},
      {32, [&](int64_t n) { return "z = input(f32, [" + numbered("1, ", n) + "])"; }},
      {int64_t{1} << 56, [](int64_t n) { return "z = input(f32, [" + std::to_string(n) + "])"; }},
      {1024, [&](int64_t n) { return numbered("d? = dim(1)\n", n); }},
      {256, [&](int64_t n) { return numbered("y.split(0, 1)\n", n); }},
      {1024, [&](int64_t n) { return numbered("z", n) + " = -x"; }},
      {256, [&](int64_t n) { return numbered("mesh(a?=1)\n", n); }},
      {32, [&](int64_t n) { return "mesh(" + numbered("a?=1, ", n) + ")"; }},
      {1 << 20, [](int64_t n) { return "mesh(a=" + std::to_string(n) + ")"; }},
  };
  const std::string head = "x = input(f32, [4])\ny = -x\noutput(y)\n";
  for (const auto& [limit, statements] : limits) {
    EXPECT_EQ(error_of(head + statements(limit)), "no error") << statements(2);
    EXPECT_THAT(error_of(head + statements(limit + 1)),
                HasSubstr(limit > 1 << 20 ? "2^56" : std::to_string(limit)))
        << statements(2);
  }
}

TEST(Reader, AProgramsNameMayHideAnOp) {
  EXPECT_EQ(error_of("input = input(f32, [4])\nadd = sum(input)\nsum = add + 1\noutput(sum)"), "no error");
}

TEST(Reader, NewDefaultsTakeTheDeclaredTypes) {
  const std::string text =
      "t = dim(4)\nrate = scalar(0.5)\nstep = scalar(1)\ny = full(f32, [t], rate * step)\noutput(y)";
  const Fusion fusion = read_program(text, {.defaults = {{"t", 1e3}, {"rate", int64_t{3}}, {"step", 7.0}}});
  EXPECT_EQ(fusion.default_sizes(), (SizeValues{{"t", 1000}}));
  EXPECT_EQ(fusion.default_scalars(), (ScalarValues{{"rate", 3.0}, {"step", int64_t{7}}}));
  EXPECT_THAT(error_of(text, {{"step", 1.5}}), HasSubstr("step is an integer"));
  EXPECT_THAT(error_of(text, {{"t", int64_t{-1}}}), HasSubstr("negative"));
  EXPECT_THAT(error_of(text, {{"rat", 1.0}}), HasSubstr("did you mean 'rate'"));
}

TEST(Reader, RefusesWhatWouldExhaustTheStackOrMemory) {
  const std::string head = "t = dim(1)\nu = dim(1)\nx = input(f32, [4])\nv0 = t + u\nw0 = []\n";
  std::string squares = head;
  std::string quotients = head;
  std::string lists = head;
  for (int i = 0; i < 1000; ++i) {
    const std::string from = std::to_string(i);
    const std::string to = std::to_string(i + 1);
    squares.append("v" + to).append(" = v" + from).append(" * (v" + from).append(" - 1)\n");
    quotients.append("v" + to).append(" = (v" + from).append(" + u) // t\n");
    lists.append("w" + to).append(" = [w" + from).append(", w" + from).append("]\n");
  }
  for (const std::string& text :
       {head + repeated("(", 100000), head + repeated("-", 100000), head + repeated("exp(", 100000),
        head + repeated("2 ** ", 100000), head + "y = reshape(x, [" + repeated("1, ", 40) + "4])", squares,
        quotients, lists, std::string(17 << 20, ' ')}) {
    EXPECT_THAT(error_of(text), HasSubstr("limit")) << text.substr(head.size(), 40);
  }
}

TEST(Reader, TakesLongChains) {
  EXPECT_EQ(error_of("x = input(f32, [4])\ny = x" + repeated(" + x", 50000) + "\noutput(y)"), "no error");
}

}  // namespace
}  // namespace meshfuse
