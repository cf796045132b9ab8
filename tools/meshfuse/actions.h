#pragma once

#include "options.h"

// The subcommands. The fusion's defaults are the sizes and scalars to use.
namespace meshfuse::command {

void run(const Fusion& fusion, const Options& options);
void plan(const Fusion& fusion, const Options& options);
void emit(const Fusion& fusion, const Options& options);
void bench(const Fusion& fusion, const Options& options);

}  // namespace meshfuse::command
