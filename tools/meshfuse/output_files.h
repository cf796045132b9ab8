#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace meshfuse::command {

struct OutputFile {
  std::string path;
  std::vector<std::string_view> parts;
};

/// Whether `path` is the file or pipe that standard output goes to.
bool is_standard_output(const std::string& path);

/// Refuses, before any work is done, a path that cannot be written or that is one of `kept`.
void check_output_path(const std::string& path, std::span<const std::string> kept);

/// No file is replaced until all have been written in full. A failure or an interrupt before that
/// leaves the old files as they were, and nothing beside them.
void write_output_files(std::span<const OutputFile> files);

}  // namespace meshfuse::command
