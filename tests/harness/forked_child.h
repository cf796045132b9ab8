#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace meshfuse {

/// Whether `condition` returns true in a forked child, without hanging there.
template <typename Condition>
::testing::AssertionResult holds_in_forked_child(const Condition& condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    try {
      std::_Exit(condition() ? 0 : 1);
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
      std::_Exit(2);
    }
  }
  int status = -1;
  if (child > 0) waitpid(child, &status, 0);
  if (status == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << (WIFSIGNALED(status) ? "the child hung or crashed" : "it does not hold");
}

}  // namespace meshfuse
