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

/// A private folder under TMPDIR, removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  std::string path(std::string_view name) const { return folder_ + "/" + std::string(name); }
  /// Returns the new file's path.
  std::string write(std::string_view name, std::string_view bytes) const;

 private:
  std::string folder_;
};

}  // namespace meshfuse
