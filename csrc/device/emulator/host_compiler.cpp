#include "device/emulator/host_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "device/disk_cache.h"
#include "device/emulator/fibers.h"
#include "device/emulator/launch.h"
#include "device/files.h"
#include "device/once_cache.h"
#include "support/check.h"
#include "support/environment.h"

namespace meshfuse::embedded {
std::string_view emulator_thread_state();
std::string_view emulator_intrinsics();
}  // namespace meshfuse::embedded

namespace meshfuse::emulator {
namespace {

std::string find_host_compiler() {
  const std::string chosen = environment("MESHFUSE_CXX");
  for (const std::string& name :
       chosen.empty() ? std::vector<std::string>{"g++", "c++", "clang++"} : std::vector{chosen}) {
    if (name.find('/') != std::string::npos) {
      if (access(name.c_str(), X_OK) == 0) return name;
      continue;
    }
    for (const std::string& folder : search_path("PATH")) {
      std::string path = fmt::format("{}/{}", folder, name);
      if (access(path.c_str(), X_OK) == 0) return path;
    }
  }
  fail(
      "the emulator compiles kernels with a C++20 compiler, and {}. Install g++ (apt install g++), or set "
      "MESHFUSE_CXX to a GCC or Clang",
      chosen.empty() ? "there is none on PATH" : fmt::format("cannot run MESHFUSE_CXX={}", chosen));
}

std::vector<std::string> host_options() {
  // clang-format off
  std::vector<std::string> options{
      "-std=c++20", "-O1", "-fpeel-loops", "-pipe", "-shared", "-fPIC", "-fno-plt", "-nostdlib", "-nostdinc", "-fvisibility=hidden",
      "-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fno-math-errno", "-Wno-psabi",
      "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv",
      fmt::format("-Werror=frame-larger-than={}", kMaxFrameBytes)};
  // clang-format on
#ifdef __x86_64__
  if (__builtin_cpu_supports("fma")) options.emplace_back("-mfma");  // else fmaf and floorf are calls
#endif
  return options;
}

std::string translation_unit(const KernelSource& source) {
  std::string numbers;
  for (size_t i = 0; i < source.parameters.size(); ++i) numbers += fmt::format(", {}", i);
  return fmt::format("{}{}#line 1 \"kernel\"\n{}\nEXPORT_KERNEL({}{})\n", embedded::emulator_thread_state(),
                     embedded::emulator_intrinsics(), source.text, source.name, numbers);
}

/// Runs a program, with no shell between. Its messages go to the file `log`.
bool run_program(std::vector<std::string> words, const std::string& log) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot run {}: {}", words[0], std::generic_category().message(error));
  int status = 0;  // stays 0 in a process that ignores SIGCHLD; a failure then shows as no output
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

std::string compile_object(const std::string& compiler, const std::string& name, const std::string& text) {
  const TemporaryFolder folder;
  std::vector<std::string> words = host_options();
  words.insert(words.begin(), compiler);
  words.insert(words.end(), {folder.write("kernel.cpp", text), "-o", folder.path("kernel.so"), "-lm"});
  const bool succeeded = run_program(words, folder.path("log"));
  std::optional<std::string> object = read_file(folder.path("kernel.so"));
  if (!succeeded || !object) {
    fail("{} could not compile kernel {} for the emulator:\n{}", compiler, name,
         read_file(folder.path("log")).value_or("").substr(0, 4000));
  }
  return std::move(*object);
}

std::shared_ptr<const Module> load_object(const std::string& object) {
  // The loader takes a path that it has seen for the same library, so none may come up twice.
  static std::atomic<std::uint64_t> loaded = 0;
  const TemporaryFolder folder;
  void* handle = dlopen(folder.write(fmt::format("kernel{}.so", loaded++), object).c_str(), RTLD_NOW);
  if (handle == nullptr) {
    fail("the emulator cannot load a kernel: {}. TMPDIR must be a folder that allows execution", dlerror());
  }
  const std::shared_ptr<void> library(handle, dlclose);
  auto* module = static_cast<Module*>(dlsym(handle, "meshfuse_module"));
  MESHFUSE_ASSERT(module != nullptr);
  module->current_thread = current_thread;
  return {library, module};
}

}  // namespace

std::shared_ptr<const Module> load_module(const KernelSource& source) {
  static OnceCache<std::shared_ptr<const Module>> modules;
  const std::string compiler = find_host_compiler();
  const std::string text = translation_unit(source);
  std::string key = fmt::format("emulator {} {}", MESHFUSE_HOST_PROCESSOR, file_identity(compiler));
  for (const std::string& option : host_options()) key += " " + option;
  key += "\n" + text;
  return modules.get(key, [&] {
    const DiskCache disk = DiskCache::from_environment();
    std::optional<std::string> object = disk.load(key);
    if (!object) {
      object = compile_object(compiler, source.name, text);
      disk.store(key, *object);
    }
    return load_object(*object);
  });
}

}  // namespace meshfuse::emulator
