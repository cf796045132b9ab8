#pragma once

#include <string>
#include <string_view>

namespace meshfuse {

/// A file that is in no folder, so that nothing is left of it however the process ends.
class MemoryFile {
 public:
  /// `name` shows in errors, and in the process's list of mappings.
  explicit MemoryFile(const char* name, std::string_view bytes = {});
  ~MemoryFile();
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  int descriptor() const { return descriptor_; }
  std::string contents() const;
  /// "/proc/PID/fd/", in which any process of this user finds the file under its descriptor's number.
  static std::string folder();

 private:
  int descriptor_;
};

}  // namespace meshfuse
