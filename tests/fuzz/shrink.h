#pragma once

#include <functional>
#include <string>

namespace meshfuse::fuzz {

/// The shortest program found by small edits of `text` for which `still_fails` holds. It is asked only
/// about programs that the reader takes. `text` has one statement a line.
std::string shrink_program(const std::string& text,
                           const std::function<bool(const std::string&)>& still_fails);

}  // namespace meshfuse::fuzz
