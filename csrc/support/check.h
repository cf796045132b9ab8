#pragma once

#include <fmt/core.h>

#include <utility>

#include "meshfuse/error.h"

namespace meshfuse {

/// Refuses what the user asked for.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// Reports a broken invariant.
template <typename... Args>
[[noreturn]] void internal_error(fmt::format_string<Args...> message, Args&&... args) {
  throw InternalError("meshfuse internal error: " + fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace meshfuse

#define MESHFUSE_ASSERT(condition) \
  ((condition) ? void() : ::meshfuse::internal_error("{}:{}: {}", __FILE_NAME__, __LINE__, #condition))
