#pragma once

#include <span>
#include <string>
#include <string_view>

namespace meshfuse::text {

/// "; did you mean 'gelu'?" for the first of the nearest candidates, or nothing if none is near.
std::string suggestion(std::string_view unknown, std::span<const std::string_view> candidates);

}  // namespace meshfuse::text
