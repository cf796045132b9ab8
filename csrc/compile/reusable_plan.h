#pragma once

#include "compile/number_program.h"
#include "compile/pipeline.h"
#include "compile/program.h"
#include "compile/step_origins.h"

namespace meshfuse::compile {

/// The symbols that stand for a signature's values while one plan is made.
struct PlanParameters {
  std::vector<Expr> symbols;  ///< by position in the signature
  Bindings coordinates;

  Bindings bind(const Signature& signature) const;
};

/// A rank's plan, with all that a later call needs in order to test its guards and evaluate it.
struct ReusablePlan {
  struct Output {
    layout::Shape extents;
    std::vector<Expr> strides;
    bool supplied = false;  ///< planned for the caller's layout
  };
  struct Buffer {
    Expr tensor_bytes;     ///< of its elements, without padding or gaps
    Expr workspace_bytes;  ///< 0 in the caller's memory
  };

  Plan plan;
  PlanParameters parameters;
  std::vector<std::optional<Output>> outputs;  ///< nothing where the rank holds no piece
  std::vector<Buffer> buffers;
  std::vector<StepOrigins> step_origins;
  NumberProgram numbers;
  std::vector<int> negative_strides;  ///< the signature's values that the plan takes to be negative
  ExpressionTable guards, expressions;

  /// The values of `expressions`, if the plan serves this call.
  std::optional<ExpressionTable::Values> match(const Program& program, const Signature& signature) const;
};

std::shared_ptr<const ReusablePlan> make_plan(const Program& program, const Distribution& distribution,
                                              const Signature& signature, const PipelineOptions& options);

}  // namespace meshfuse::compile
