#pragma once

#include "bindings.h"
#include "meshfuse/external_op.h"

namespace meshfuse::python {

/// The object that Python gave as the op's `run`; None if the op was not defined in Python, or has none.
nb::object python_function_of(const ExternalOpDefinition& op);

}  // namespace meshfuse::python
