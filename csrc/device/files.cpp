#include "device/files.h"

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/check.h"
#include "support/environment.h"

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

TemporaryFolder::TemporaryFolder() {
  const std::string chosen = environment("TMPDIR");
  const std::string parent = chosen.empty() ? "/tmp" : chosen;
  folder_ = std::filesystem::absolute(parent) / "meshfuse-XXXXXX";
  if (mkdtemp(folder_.data()) == nullptr) {
    fail("cannot create a folder in {}: {}. Set TMPDIR to a writable one", parent,
         std::generic_category().message(errno));
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string TemporaryFolder::write(std::string_view name, std::string_view bytes) const {
  std::string file = path(name);
  if (!write_file(file, bytes)) fail("cannot write {}: {}", file, std::generic_category().message(errno));
  return file;
}

}  // namespace meshfuse
