#include <unistd.h>

#include <cmath>
#include <fstream>
#include <thread>

#include "device/test_kernels.h"

namespace meshfuse::testing {
namespace {

using ::testing::ElementsAre;

// One kernel holds many faults, chosen by `n`, since each compile takes a while.
struct Fault {
  std::string body, message;
};

void expect_faults(const std::vector<Fault>& faults, int shared_bytes) {
  std::string body;
  for (size_t i = 0; i < faults.size(); ++i)
    body += "if (n == " + std::to_string(i) + ") {" + faults[i].body + "}\n";
  const KernelSource source = kernel_with_body(body, 64, shared_bytes);
  for (int n = 0; const Fault& fault : faults) {
    EXPECT_THAT([&] { Probe{.n = n}.run(source); }, FailsWith(fault.message)) << fault.body;
    ++n;
  }
  EXPECT_NO_THROW(Probe{.n = -1}.run(source));
}

TEST(Emulator, CatchesFaultsInGlobalMemory) {
  expect_faults(
      {{"load_global<Floats<2>>(x, 5 * t);", "8-byte load at byte 20 of x, which is misaligned"},
       {"store_global(y, 4 * t + 2, Floats<4>{});", "16-byte store at byte 8 of y, which is misaligned"},
       {"load_global<f32>(x, 961 + t);",
        "thread 63 makes a 4-byte load at byte 4096 of x, which is out of bounds"},
       {"load_global<f32>(x, 40 * t);",
        "thread 26 makes a 4-byte load at byte 4160 of x, which is out of bounds"},
       {"load_global<f32>(x, 20 - t);",
        "thread 21 makes a 4-byte load at byte -4 of x, which is out of bounds"},
       {"load_global<Floats<2>>(x, 2 * t + t / 9);",
        "thread 9 makes a 8-byte load at byte 76 of x, which is misaligned"},
       {"store_global(y, t - 1, 0.0f);", "at byte -4 of y, which is out of bounds"},
       {"atomic_add(y, 1024, 1.0f);", "atomic add at byte 4096 of y, which is out of bounds"},
       {"load_global<f32>(x, i64{1} << 32);", "out of bounds"},
       {"store_global(x, t, 0.0f);", "changes a read-only parameter"},
       {"load_global<Floats<8>>(x, 8 * t);", "wider than the 16 bytes"}},
      0);
}

TEST(Emulator, CatchesFaultsInSharedMemory) {
  expect_faults(
      {{"store_shared(4 * t + 2, 0.0f);", "misaligned"},
       {"store_shared(8 * t, 0.0f);", "at byte 256 of shared memory, which is out of bounds"},
       {"store_shared(0, Floats<8>{});", "wider than the 16 bytes"},
       {"load_shared<f32>(4 * t);", "reads unwritten memory"},
       {"store_shared(4 * t, u16{}); barrier(); load_shared<f32>(4 * t);", "reads unwritten memory"},
       {"store_shared(4 * t, 0.0f); load_shared<f32>(0);", "races with a store by thread 0"},
       {"store_shared(t / 2, u8{});", "races with a store by thread 0"},
       {"store_shared(4 * t, 0.0f); shuffle_xor(0, 1); load_shared<f32>(4 * (t ^ 1));", "races with a store"},
       {"store_shared(4 * t, 0.0f); barrier(); load_shared<f32>(252); store_shared(4 * t, 1.0f);",
        "races with a load"}},
      256);
}

TEST(Emulator, CatchesDivergence) {
  expect_faults({{"if (t < 32) barrier();", "while thread 32 has returned"},
                 {"if (t < 5) barrier(); else\n barrier();", "divergent"},
                 {"for (i32 i = 0; i < 2; ++i) if (i == t / 32) barrier();", "in another iteration"},
                 {"if (t != 40) shuffle_xor(0, 1);", "while thread 40 has returned"},
                 {"if (t % 2) shuffle_xor(0, 1); barrier();", "divergent"},
                 {"shuffle_xor(0, 32);", "beyond its warp"}},
                0);
  EXPECT_THAT([] { Probe().run(kernel_with_body("shuffle_xor(0, 1);", 40)); }, FailsWith("only 8 lanes"));
  KernelSource undeclared = kernel_with_body("shuffle_xor(0, 1);");
  undeclared.synchronizes = false;
  EXPECT_THAT([&] { Probe().run(undeclared); }, FailsWith("declared not to synchronize"));
}

TEST(Emulator, ForgetsSharedMemoryBetweenBlocks) {
  const auto source =
      kernel_with_body("if (blockIdx.x == 1) store_shared(0, 0.0f); load_shared<f32>(0);", 1, 4);
  EXPECT_THAT([&] { (Probe{.grid = {2, 1, 1}}.run(source)); }, FailsWith("unwritten"));
}

TEST(Emulator, CatchesOutputsNotWrittenOnce) {
  const KernelSource source = kernel_with_body("if (t < n) store_global(y, t % 64, 1.0f);", 128);
  const auto run = [&](int n) { return Probe{.n = n, .must_write = 256}.run(source); };
  EXPECT_THAT([&] { run(63); }, FailsWith("y is left partly unwritten: 252 bytes"));
  EXPECT_THAT([&] { run(65); }, FailsWith("writes an element twice"));
  const std::vector<float> y = run(64);
  EXPECT_EQ(y[63], 1);
  EXPECT_TRUE(std::isnan(y[64])) << "fresh memory is poisoned";
}

TEST(Emulator, NamesTheThreadThatWritesAnElementAgain) {
  const KernelSource source = kernel_with_body(R"(
    if (t == 0) store_global(y, 40, 0.0f);
    if (n == 0) store_global(y, 17 + t, 1.0f);
    if (n == 1) store_global(y, 4 * t, 1.0f);
    if (n == 2) store_global(y, t < 6 ? t : 6, 1.0f);)",
                                               32);
  const std::vector<std::string> culprits{"thread 23 makes a 4-byte store at byte 160",
                                          "thread 10 makes a 4-byte store at byte 160",
                                          "thread 7 makes a 4-byte store at byte 24"};
  for (int n = 0; n < std::ssize(culprits); ++n) {
    EXPECT_THAT([&] { (Probe{.n = n, .must_write = 132}.run(source)); },
                FailsWith(culprits[n] + " of y, which writes an element twice"));
  }
}

TEST(Emulator, RefusesLaunchesOverTheLimits) {
  const auto with = [](auto change) {
    return [=] {
      KernelSource source = kernel_with_body("");
      Probe probe;
      change(source, probe);
      probe.run(source);
    };
  };
  EXPECT_THAT(with([](auto& source, auto&) { source.block = {64, 32, 1}; }), FailsWith("2048 threads"));
  EXPECT_THAT(with([](auto& source, auto&) { source.block = {1, 1, 65}; }), FailsWith("65 threads along z"));
  EXPECT_THAT(with([](auto& source, auto&) { source.shared_bytes = 228 * 1024; }),
              FailsWith("shared memory"));
  EXPECT_THAT(with([](auto&, auto& probe) { probe.grid[1] = 65536; }), FailsWith("65536 blocks along y"));
  EXPECT_THAT(with([](auto& source, auto&) { source.text.replace(source.text.find("1024"), 4, "32"); }),
              FailsWith("launch bound of 32"));
  EXPECT_THAT([] { Probe().run(kernel_with_body("undeclared();")); }, FailsWith("undeclared"));
}

TEST(Emulator, AllowsWideVectorsWhereTheArchitectureDoes) {
  Probe probe{.device = Device::open({.kind = DeviceKind::Emulator, .arch = "sm_100"})};
  EXPECT_EQ(probe.run(kernel_with_body("store_global(y, 8 * t, load_global<Floats<8>>(x, 8 * t));"))[511],
            511);
}

TEST(Emulator, ReducesWithShufflesAndBarriersOnSeveralThreads) {
  const KernelSource source = kernel_with_body(R"(
    f32 sum = load_global<f32>(x, 128 * blockIdx.x + t);
    for (i32 mask = 16; mask > 0; mask /= 2) sum += bit_cast<f32>(shuffle_xor(bit_cast<u32>(sum), mask));
    if (t % 32 == 0) store_shared(t / 32 * 4, sum);
    barrier();
    const auto sums = load_shared<Floats<4>>(0);
    if (t == 0) store_global(y, blockIdx.x, sums.at[0] + sums.at[1] + sums.at[2] + sums.at[3]);)",
                                               128, 16);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const std::vector<float> y = Probe{.grid = {8, 1, 1}, .must_write = 32}.run(source);
      for (int block = 0; block < 8; ++block) EXPECT_EQ(y[block], 128 * 128 * block + 127 * 64);
    });
  }
}

TEST(Emulator, RunsEachBlockOnceAndOutOfOrder) {
  const KernelSource source = kernel_with_body(R"(
    const i32 block = blockIdx.x + 5 * (blockIdx.y + 4 * blockIdx.z);
    const f32 before = load_global<f32>(y, 100), turn = before != before ? 0 : before;
    store_global(y, block, turn);
    store_global(y, 100, turn + 1);)",
                                               1);
  std::vector<float> turns = Probe{.grid = {5, 4, 3}}.run(source);
  turns.resize(60);
  EXPECT_FALSE(std::ranges::is_sorted(turns) || std::ranges::is_sorted(turns, std::greater{}));
  std::ranges::sort(turns);
  for (int i = 0; i < 60; ++i) EXPECT_EQ(turns[i], i);
}

TEST(Emulator, CountsBytesAndSectors) {
  const KernelSource source = kernel_with_body(R"(
    if (n == 0) store_global(y, 4 * t, load_global<Floats<4>>(x, 4 * t));
    if (n == 1) load_global<f32>(x, 8 * t);
    if (n == 2) load_global<f32>(x, 0);
    if (n == 3) load_global<f32>(x, t + 1);
    if (n == 4) load_global<f32>(x, t * 5 % 32);
    if (n == 5) for (i32 i = 0; i < 4; ++i) if (t % 4 != i) load_global<f32>(x, 32 * i + t);
    if (n == 6) { if (t % 2) load_global<f32>(x, t); else load_global<f32>(x, t); })",
                                               32);
  // In case 5, a count of each lane's own loads would mix up the iterations.
  const std::vector<double> expected{1, 0.125, 0.125, 0.8, 1, 0.75, 0.5};
  for (int n = 0; n < std::ssize(expected); ++n) {
    Probe probe{.n = n};
    probe.run(source);
    EXPECT_DOUBLE_EQ(probe.counts.coalescing(), expected[n]) << n;
    if (n == 0) {
      EXPECT_THAT(probe.counts.bytes, ElementsAre(512, 512, 0));
    }
  }
}

TEST(Emulator, CountsBankConflicts) {
  const KernelSource source = kernel_with_body(R"(
    if (n == 0) store_shared(4 * t, 0.0f);
    if (n == 1) store_shared(128 * t, 0.0f);
    if (n == 2) store_shared(132 * t, 0.0f);
    if (n == 3) store_shared(16 * t, Floats<4>{});
    if (n == 4) store_shared(32 * t, Floats<4>{});
    if (n == 5) store_shared(16 * t, Floats<2>{});
    if (n == 6) store_shared(t, u8{});
    if (n == 7) { if (t == 0) store_shared(0, 0.0f); barrier(); load_shared<f32>(0); })",
                                               32, 8192);
  const std::vector<int> expected{0, 31, 0, 0, 4, 2, 0, 0};
  for (int n = 0; n < std::ssize(expected); ++n) {
    Probe probe{.n = n};
    probe.run(source);
    EXPECT_EQ(probe.counts.bank_conflicts, expected[n]) << n;
  }
}

TEST(Emulator, ApproximatesAsCloselyAsTheHardwareAndFlushesSubnormals) {
  const auto source = kernel_with_body("store_global(y, t, approximate_exp2((t - 512) * 0.265625f));", 1024);
  const std::vector<float> y = Probe().run(source);
  for (int i = 0; i < 1024; ++i) {
    const double exact = std::exp2((i - 512) * 0.265625);
    if (exact < 0x1p-126 || exact >= 0x1p128) {
      EXPECT_EQ(y[i], exact < 1 ? 0 : INFINITY);
    } else {
      EXPECT_NEAR(y[i] / exact, 1, 0x1p-22) << i;
    }
  }
}

TEST(Emulator, PoisonsHugeBuffersWithoutTouchingThem) {
  const auto resident_bytes = [] {
    std::int64_t total = 0, resident = 0;
    std::ifstream("/proc/self/statm") >> total >> resident;
    return resident * getpagesize();
  };
  const Device device = Device::open({.kind = DeviceKind::Emulator});
  const std::int64_t before = resident_bytes(), bytes = (std::int64_t{1} << 31) + 4;
  auto* memory = static_cast<float*>(device.allocate(bytes));
  memory[0] = 1;
  EXPECT_TRUE(std::isnan(memory[bytes / 4 - 1]));
  EXPECT_LT(resident_bytes() - before, 64 << 20);
  device.free(memory);
  EXPECT_THAT([&] { device.free(memory); }, FailsWith("freed it already"));
  EXPECT_THAT([&] { device.allocate(std::size_t{1} << 60); }, FailsWith("out of memory"));
}

}  // namespace
}  // namespace meshfuse::testing
