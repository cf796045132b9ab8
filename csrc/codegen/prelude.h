#pragma once

#include <string>
#include <string_view>

namespace meshfuse::codegen {

/// The definitions of the portable prelude that `kernels` need; the rest would only slow the compiler.
/// They are taken by paragraph, so in prelude/*.cuh a blank line parts two definitions and never one.
std::string prelude_for(std::string_view kernels);

}  // namespace meshfuse::codegen
