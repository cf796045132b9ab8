#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#include "device/cuda/nvrtc.h"
#include "device/disk_cache.h"
#include "device/files.h"
#include "device/once_cache.h"
#include "device/temporary_folder.h"
#include "device/test_kernels.h"
#include "support/environment.h"

namespace meshfuse::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;

class DiskCacheTest : public ::testing::Test {
 protected:
  std::vector<fs::path> entries() const {
    std::vector<fs::path> paths;
    for (const auto& file : fs::directory_iterator(folder)) {
      if (file.path().extension() != ".ledger") paths.push_back(file.path());
    }
    return paths;
  }

  TemporaryFolder root;
  std::string folder = root.path("nested/cache");
  DiskCache cache{folder, 1 << 20};
};

TEST_F(DiskCacheTest, KeepsAnyBytesInAPrivateFolder) {
  const std::string key("../a\0\nb", 7), value("x\0y", 3);
  EXPECT_EQ(cache.load(key), std::nullopt);
  cache.store(key, value);
  cache.store("empty", "");
  EXPECT_EQ(DiskCache(folder, 1 << 20).load(key), value);
  EXPECT_EQ(cache.load("empty"), "");
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  fs::permissions(folder, fs::perms::all);
  EXPECT_EQ(cache.load(key), std::nullopt) << "anyone could have planted it";
}

TEST_F(DiskCacheTest, MissesOnTornCorruptAndForeignEntries) {
  cache.store("key", "a value");
  const fs::path path = entries().at(0);
  const std::string good = read_file(path).value_or("");
  for (size_t i = 0; i < good.size(); ++i) {
    std::string flipped = good;
    flipped[i] ^= 1;
    for (const std::string& bad : {flipped, good.substr(0, i)}) {
      ASSERT_TRUE(write_file(path, bad));
      EXPECT_EQ(cache.load("key"), std::nullopt) << i;
    }
  }
  fs::remove(path);
  cache.store("other", "a value");
  fs::rename(entries().at(0), path);  // as if their hashes were equal
  EXPECT_EQ(cache.load("key"), std::nullopt);
  cache.store("key", "mended");
  EXPECT_EQ(cache.load("key"), "mended");
}

TEST_F(DiskCacheTest, WorksWithoutAUsableFolder) {
  for (const std::string& unusable : {root.write("file", "") + "/cache", root.path("file"), std::string()}) {
    const DiskCache broken(unusable, 1 << 20);
    broken.store("key", "value");
    EXPECT_EQ(broken.load("key"), std::nullopt);
  }
}

TEST_F(DiskCacheTest, StaysBoundedAndKeepsWhatIsUsed) {
  cache.store("favourite", "value");
  const std::string bystander = folder + "/meshfuse-notes.txt";
  ASSERT_TRUE(write_file(bystander, "not an entry"));
  for (int i = 0; i < 40; ++i) {
    for (const fs::path& path : entries())
      fs::last_write_time(path, fs::last_write_time(path) - std::chrono::minutes(1));
    ASSERT_EQ(cache.load("favourite"), "value");
    cache.store(std::to_string(i), std::string(100'000, 'x'));
    std::uintmax_t total = 0;
    for (const fs::path& path : entries()) total += fs::file_size(path);
    ASSERT_LE(total, 1 << 20);
  }
  EXPECT_EQ(cache.load("0"), std::nullopt);
  EXPECT_TRUE(cache.load("39"));
  EXPECT_TRUE(fs::exists(bystander));
}

TEST_F(DiskCacheTest, SurvivesConcurrentWritersThatAreKilled) {
  const auto value_of = [](int writer) { return std::string(100'000, static_cast<char>('a' + writer)); };
  cache.store("key", value_of(0));
  std::vector<pid_t> writers;
  for (int writer = 0; writer < 3; ++writer) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(10);
      while (true) cache.store("key", value_of(writer));
    }
    writers.push_back(child);
  }
  for (const pid_t writer : writers) {
    for (int i = 0; i < 100; ++i) {
      const std::optional<std::string> value = cache.load("key");
      EXPECT_TRUE(value && *value == value_of(value->at(0) - 'a'));
    }
    kill(writer, SIGKILL);
    waitpid(writer, nullptr, 0);
  }
  EXPECT_TRUE(cache.load("key"));
}

TEST(OnceCache, MakesEachValueOnceAndForgetsFailuresAndOldValues) {
  OnceCache<int> cache(2);
  std::atomic<int> made = 0;
  const auto make = [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return ++made;
  };
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) thread = std::jthread([&] { EXPECT_EQ(cache.get("a", make), 1); });
  threads.clear();
  EXPECT_THROW(cache.get("b", []() -> int { throw Error("no"); }), Error);
  EXPECT_EQ(cache.get("b", make), 2);
  EXPECT_EQ(cache.get("a", make), 1);
  EXPECT_EQ(cache.get("c", make), 3);
  EXPECT_EQ(cache.get("b", make), 4);
}

TEST(Nvrtc, CompilesForEachArchitectureWithoutContraction) {
  if (!nvrtc_available()) GTEST_SKIP() << "no NVRTC";
  const KernelSource source = kernel_with_body(R"(
    auto v = load_global<Floats<4>>(x, 4 * t);
    v.at[0] = v.at[1] * v.at[2] + v.at[0];
    store_global(y, 4 * t, v);)");
  for (const std::string arch : {"sm_80", "sm_90"}) {
    const NvrtcOutput output = compile_with_nvrtc(source.text, Target::named(arch));
    EXPECT_THAT(output.cubin, HasSubstr("\177ELF"));
    EXPECT_THAT(output.ptx, AllOf(HasSubstr(".target " + arch), HasSubstr("ld.global.v4"),
                                  HasSubstr("mul.rn"), Not(HasSubstr("fma"))));
    EXPECT_THAT(output.log, HasSubstr("0 bytes spill stores"));
  }
  EXPECT_THAT([] { compile_with_nvrtc("\nnonsense", Target::named("sm_90")); }, FailsWith("kernel.cu(2)"));
}

// Each of these runs in a fresh process, whose own caches are empty.
class FreshProcess : public ::testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
  static void report(const std::function<void()>& body) {
    try {
      body();
    } catch (const Error& error) {
      std::fputs(error.what(), stderr);
    }
    std::_Exit(0);
  }
};

TEST_F(FreshProcess, SaysWhatToInstall) {
  const auto without_compiler = [] {
    setenv("PATH", "/nonexistent", 1);
    unsetenv("MESHFUSE_CXX");
    Probe().run(kernel_with_body(""));
  };
  EXPECT_EXIT(report(without_compiler), ::testing::ExitedWithCode(0), "Install g\\+\\+");
  if (Device::gpu_count() > 0) return;
  EXPECT_EQ(Device::open().kind(), DeviceKind::Emulator);
  EXPECT_THAT([] { Device::open({.kind = DeviceKind::Cuda}); },
              ::testing::ThrowsMessage<Error>(::testing::ContainsRegex("Install|NO_DEVICE")));
}

TEST_F(FreshProcess, TakesACubinFromDiskWithoutLoadingNvrtc) {
  if (!nvrtc_available()) GTEST_SKIP() << "no NVRTC";
  const TemporaryFolder folder;
  // The child process repeats this test from its start, and must keep the parent's folder.
  setenv("MESHFUSE_TEST_FOLDER", folder.path("cache").c_str(), 0);
  const auto compile = [&] {
    setenv("MESHFUSE_CACHE_DIR", environment("MESHFUSE_TEST_FOLDER").c_str(), 1);
    unsetenv("MESHFUSE_CACHE_MB");
    const NvrtcOutput output = compile_with_nvrtc(kernel_with_body("").text, Target::named("sm_90"));
    const bool loaded = read_file("/proc/self/maps").value_or("").find("libnvrtc") != std::string::npos;
    fs::remove(folder.path(""));
    throw Error((loaded ? "loaded " : "skipped ") + output.log);
  };
  EXPECT_EXIT(report(compile), ::testing::ExitedWithCode(0), "loaded .*registers");
  EXPECT_EXIT(report(compile), ::testing::ExitedWithCode(0), "skipped .*registers");
}

}  // namespace
}  // namespace meshfuse::testing
