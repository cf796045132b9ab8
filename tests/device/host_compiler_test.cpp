// What the emulator's compiles leave behind, and what they say, when they fail or are cut short.

#include <filesystem>
#include <latch>

#include "device/once_cache.h"
#include "device/temporary_folder.h"
#include "device/test_kernels.h"
#include "harness/forked_child.h"
#include "harness/interruption.h"
#include "harness/loaded_kernels.h"
#include "harness/scoped_variable.h"

namespace meshfuse::testing {
namespace {

/// Compiles with a script of the test's, in a TMPDIR of its own and with no disk cache.
class HostCompiler : public ::testing::Test {
 protected:
  HostCompiler() { std::filesystem::create_directory(temporary); }

  void set_script(const std::string& commands) const {
    folder.write("compiler", "#!/bin/sh\ncd \"$(dirname \"$0\")\"\n" + commands + "\n");
    std::filesystem::permissions(folder.path("compiler"), std::filesystem::perms::owner_all);
  }
  bool has(std::string_view file) const { return std::filesystem::exists(folder.path(file)); }
  void wait_for(std::string_view file) const {
    for (int i = 0; i < 6000 && !has(file); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ASSERT_TRUE(has(file));
  }
  static bool copies() {
    return Probe().run(kernel_with_body("store_global(y, t, load_global<f32>(x, t));"))[5] == 5;
  }

  TemporaryFolder folder;
  std::string temporary = folder.path("tmp");
  ScopedVariable tmpdir{"TMPDIR", temporary}, compiler{"MESHFUSE_CXX", folder.path("compiler")},
      no_cache{"MESHFUSE_CACHE_MB", "0"};
};

TEST_F(HostCompiler, GivesTheReasonWhenItsFilesCannotBeWritten) {
  // A limit on the size of files stands for a full disk, which only root could mount.
  set_script("trap '' XFSZ; ulimit -f 1; LC_ALL=C exec g++ \"$@\"");
  EXPECT_THAT(copies, AllOf(FailsWith("File too large"), FailsWith(temporary + " (TMPDIR)")));
  set_script("kill -KILL $$");
  EXPECT_THAT(copies, FailsWith("was ended by signal 9"));
  set_script("exit 0");
  EXPECT_THAT(copies, FailsWith("wrote nothing"));
  EXPECT_TRUE(std::filesystem::is_empty(temporary));
}

TEST_F(HostCompiler, LeavesNothingWhenTheProcessIsKilled) {
  set_script("kill -KILL $PPID; g++ \"$@\"; touch done");
  EXPECT_FALSE(holds_in_forked_child(copies));
  wait_for("done");
  EXPECT_TRUE(std::filesystem::is_empty(temporary));
}

TEST_F(HostCompiler, IsEndedByAnInterruptionWhichIsNotRemembered) {
  set_script(
      "test -e ended && exec g++ \"$@\"\n"
      "(trap 'touch ended; exit' TERM; touch started; sleep 60 & wait)");
  {
    const ScopedInterruption interruption([&] { return has("started"); });
    EXPECT_THROW(copies(), Interrupted);
  }
  wait_for("ended");
  EXPECT_TRUE(std::filesystem::is_empty(temporary));
  EXPECT_TRUE(copies());
}

TEST_F(HostCompiler, ServesAChildForkedDuringTheSameCompile) {
  set_script("mkdir started 2>/dev/null && until test -e go; do sleep 0.02; done\nexec g++ \"$@\"");
  const std::jthread compiling([] { EXPECT_TRUE(copies()); });
  wait_for("started");
  EXPECT_TRUE(holds_in_forked_child(copies));
  folder.write("go", "");
}

TEST_F(HostCompiler, KeepsABoundedNumberOfKernelsLoadedBesidesThoseInUse) {
  // Every text gets the first one's object, which spares hundreds of compiles.
  set_script("test -e object && exec cat object >&3\ng++ \"$@\" && cat /proc/self/fd/3 > object");
  const Device device = Device::open({.kind = DeviceKind::Emulator});
  const auto load = [&](int number) {
    const KernelSource source = kernel_with_body("store_global(y, t, 7.f); // " + std::to_string(number));
    return device.impl().compile({&source, 1})[0];
  };
  std::shared_ptr<const Kernel> in_use = load(0);
  for (int number = 1; number < 300; ++number) load(number);
  const int loaded = loaded_kernel_count();
  EXPECT_EQ(loaded, 256 + 1);

  std::vector<float> values(64);
  float* data = values.data();
  int n = 0;
  std::vector<void*> arguments{static_cast<void*>(&data), static_cast<void*>(&data), &n};
  const std::vector<ParameterBounds> bounds{{}, {0, 256}, {}};
  in_use->launch({1, 1, 1}, arguments.data(), nullptr, {bounds});
  EXPECT_EQ(values[63], 7);
  in_use = nullptr;
  EXPECT_EQ(loaded_kernel_count(), loaded - 1);
}

TEST(OnceCache, PassesTheWorkOnWhenItsMakerIsInterrupted) {
  OnceCache<int> cache;
  std::latch making(1), waiter_interrupted(1);
  const auto interrupted_make = [&]() -> int {
    making.count_down();
    waiter_interrupted.wait();
    throw Interrupted();
  };
  const std::jthread maker([&] { EXPECT_THROW(cache.get("a", interrupted_make), Interrupted); });
  making.wait();
  const std::jthread patient([&] { EXPECT_EQ(cache.get("a", [] { return 7; }), 7); });
  const ScopedInterruption interruption;
  EXPECT_THROW(cache.get("a", [] { return 8; }), Interrupted);
  waiter_interrupted.count_down();
}

}  // namespace
}  // namespace meshfuse::testing
