#pragma once

#include <stdexcept>

#include "meshfuse/export.h"

namespace meshfuse {

/// The program, its arguments or the machine cannot do what was asked; the message names the cause.
class MESHFUSE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An invariant of meshfuse itself is broken: always a bug in meshfuse.
class MESHFUSE_API InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace meshfuse
