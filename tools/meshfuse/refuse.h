#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "meshfuse/error.h"

namespace meshfuse::command {

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// Refuses with the reason that `errno` gives.
[[noreturn]] inline void refuse_file(std::string_view action, const std::string& path) {
  refuse("cannot {} {}: {}", action, path, std::generic_category().message(errno));
}

}  // namespace meshfuse::command
