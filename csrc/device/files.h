#pragma once

#include <optional>
#include <string>
#include <string_view>

// What compilers and caches need from the file system.
namespace meshfuse {

std::optional<std::string> read_file(const std::string& path);
[[nodiscard]] bool write_file(const std::string& path, std::string_view bytes);

/// Text that changes when the file is replaced: a program's version, without running it.
std::string file_identity(const std::string& path);

}  // namespace meshfuse
