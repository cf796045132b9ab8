#pragma once

#include "meshfuse/external_op.h"
#include "runtime/library_functions.h"

namespace meshfuse {

/// Refuses an external op that a program file has only described.
void require_external_function(const ir::Tensor& op);

/// Whether the device has no index of a letter that may be cut. Each result then has that letter and is
/// empty, or is a sum of no terms.
bool has_no_work(const FunctionCall& call);

/// The pieces as the op's function sees them.
ExternalCall lend_pieces(const FunctionCall& call, const DeviceImpl& device, Stream stream);

/// Hands the pieces to the caller's function.
void run_external_step(const FunctionCall& call, DeviceImpl& device, Stream stream);

/// `work` stands in for that function, and gives the call's results their addresses. It has been called when
/// this returns, on the emulator too.
void run_delegated_step(const FunctionCall& call, DeviceImpl& device, Stream stream,
                        const std::function<void()>& work);

}  // namespace meshfuse
