#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace meshfuse {

/// Runs a program, with no shell between, and waits for it. It gets `descriptors[i]` as its descriptor i.
/// Returns how it failed, such as "exited with status 1", or nothing if it succeeded.
///
/// If the wait is interrupted, the program and those that it started are ended first.
std::optional<std::string> run_child_process(std::vector<std::string> words,
                                             std::span<const int> descriptors);

}  // namespace meshfuse
