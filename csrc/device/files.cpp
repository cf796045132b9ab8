#include "device/files.h"

#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace meshfuse {

std::optional<std::string> read_file(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

bool write_file(const std::string& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::binary);
  file << bytes;
  file.close();
  return file.good();
}

std::string file_identity(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::path real = std::filesystem::canonical(path, ignored);
  return fmt::format("{} {} {}", real.string(), std::filesystem::file_size(real, ignored),
                     std::filesystem::last_write_time(real, ignored).time_since_epoch().count());
}

}  // namespace meshfuse
