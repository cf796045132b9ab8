#pragma once

#include <string>

#include "meshfuse/plan_description.h"

// What a plan's text and its graph both say.
namespace meshfuse::report {

/// Control characters in a user's name could forge a line or drive the terminal.
std::string printable(std::string text);
/// Such as "bf16[8, 4096]".
std::string type_text(const TensorDescription& tensor);
/// Such as "on stream 1 after step 0".
std::string stream_text(const StepDescription& step);

}  // namespace meshfuse::report
