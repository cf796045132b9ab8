#include "device/child_process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <system_error>
#include <thread>

#include "meshfuse/interrupt.h"
#include "support/check.h"

namespace meshfuse {
namespace {

constexpr std::chrono::milliseconds kChildPollPeriod{1};

pid_t spawn(std::vector<std::string>& words, std::span<const int> descriptors) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  // By way of spare numbers, since one descriptor may have the number that another is to get.
  const int count = static_cast<int>(descriptors.size());
  const int spare = std::max(std::ranges::max(descriptors) + 1, count);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int error = 0;
  for (int i = 0; i < count && error == 0; ++i)
    error = posix_spawn_file_actions_adddup2(&actions, descriptors[i], spare + i);
  for (int i = 0; i < count && error == 0; ++i)
    error = posix_spawn_file_actions_adddup2(&actions, spare + i, i);

  // In a process group of its own, one signal reaches all its children. A terminal's Ctrl-C reaches none of
  // them, so it cannot fail the work of an application that chooses to go on.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  pid_t child = 0;
  if (error == 0) error = posix_spawn(&child, argv[0], &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot run {}: {}", words[0], std::generic_category().message(error));
  return child;
}

/// In a process that ignores SIGCHLD, `status` is left as it was.
bool has_ended(pid_t child, int& status) { return waitpid(child, &status, WNOHANG) != 0; }

/// SIGTERM comes first, since a compiler then removes its temporary files.
void end_process_group(pid_t child) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  kill(-child, SIGTERM);
  for (int status = 0; !has_ended(child, status); std::this_thread::sleep_for(kChildPollPeriod)) {
    if (std::chrono::steady_clock::now() > deadline) kill(-child, SIGKILL);
  }
}

}  // namespace

std::optional<std::string> run_child_process(std::vector<std::string> words,
                                             std::span<const int> descriptors) {
  const pid_t child = spawn(words, descriptors);
  int status = 0;
  try {
    for (; !has_ended(child, status); std::this_thread::sleep_for(kChildPollPeriod)) check_interrupt();
  } catch (...) {
    end_process_group(child);
    throw;
  }
  if (WIFSIGNALED(status))
    return fmt::format("was ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  if (WEXITSTATUS(status) != 0) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return std::nullopt;
}

}  // namespace meshfuse
