#pragma once

#include "compile/pipeline.h"
#include "support/target.h"

// The launch variant that was fastest, kept in the disk cache. `plan` is the heuristics' own choice.
namespace meshfuse::compile {

/// 0 where nothing usable is recorded.
int recorded_variant(const Plan& plan, const Target& target, bool is_emulator);
void record_variant(const Plan& plan, const Target& target, bool is_emulator, int variant);

}  // namespace meshfuse::compile
