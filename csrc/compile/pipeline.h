#pragma once

#include "host/program.h"
#include "support/target.h"
#include "symbolic/guards.h"

namespace meshfuse::compile {

/// How many launch configurations tuning tries, the heuristics' own included.
inline constexpr int kLaunchVariants = 5;

struct PipelineOptions {
  Target target;
  int rank = 0;
  bool keep_intermediate_text = false;  ///< for the dumps of domains and kernel IR
  int variant = 0;                      ///< below kLaunchVariants; 0 is the heuristics' choice
};

/// One rank's host program, for every call that meets `guards`.
struct Plan : host::Program {
  std::vector<Expr> guards;
};

/// The half of planning that all ranks share: `guards` is asked about global sizes only. Every
/// tensor of the result has a sharding.
ir::Graph distribute(const ir::Graph& program, bool strict_communication, Guards& guards);

/// One rank's steps for a distributed graph. `guards` also knows the views' parameters and the
/// coordinates of every mesh (0 for a mesh that the rank is not in).
Plan plan_rank(const ir::Graph& distributed, const dataflow::ExternalViews& views,
               const PipelineOptions& options, Guards& guards);

}  // namespace meshfuse::compile
