#pragma once

#include <string>
#include <string_view>

namespace meshfuse {

/// The parts of the portable prelude that a kernel's body calls; the rest would only slow the compiler.
std::string prelude_for(std::string_view body);

}  // namespace meshfuse
