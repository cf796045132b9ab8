#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "meshfuse/fusion.h"

namespace meshfuse::text {

struct InputView {
  std::vector<std::int64_t> strides;  ///< in elements, one a dim
  std::int64_t offset = 0;            ///< in elements from a 256-byte-aligned base
};

/// The facts of one call, to be written in place of the fusion's own defaults. All are by name.
struct CallFacts {
  SizeValues sizes;
  ScalarValues scalars;
  std::map<std::string, InputView, std::less<>> views;
  bool with_origins = false;  ///< as comments
};

/// A program file that replays the call.
std::string write_repro(const Fusion& fusion, const CallFacts& call);

}  // namespace meshfuse::text
