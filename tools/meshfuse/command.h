#pragma once

namespace meshfuse::command {

/// The `meshfuse` command. Returns its exit status: 0, 1 for a refusal or a failed check, 2 for wrong usage.
int run_command(int argc, const char* const* argv);

}  // namespace meshfuse::command
