#pragma once

#include "text/builtins.h"

namespace meshfuse::text {

/// Runs the statements of `text` against `program`, whose names then point into `text`. Returns where
/// the text ends. Throws SourceError.
Position run_statements(std::string_view text, Program& program);

}  // namespace meshfuse::text
