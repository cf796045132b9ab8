#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "meshfuse/program_text.h"

namespace meshfuse::benchmark {

using Words = std::span<char* const>;

/// Of all the process's threads. Unlike the wall clock, it stands still while other programs have the core.
inline double cpu_seconds() {
  timespec now{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// `sizes` is such as "rows 64 length 256".
inline Fusion read_sized(const char* path, const char* sizes) {
  ScalarValues defaults;
  std::istringstream words(sizes);
  std::string name;
  for (std::int64_t value = 0; words >> name >> value;) defaults[name] = value;
  return read_program_file(path, defaults);
}

/// The body of main(), for a program that takes at least `count` arguments.
inline int run_main(Words command, size_t count, std::string_view usage, void (*body)(Words)) noexcept {
  try {
    if (command.size() <= count) throw Error(fmt::format("usage: {} {}", command[0], usage));
    body(command.subspan(1));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

}  // namespace meshfuse::benchmark
