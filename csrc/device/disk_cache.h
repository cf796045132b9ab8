#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace meshfuse {

/// Bytes by key, in a folder that is private to the user and shared by their processes. It never
/// fails: an entry that is torn or corrupt, or a folder that is unusable, only makes a miss.
class DiskCache {
 public:
  /// An empty `folder` turns the cache off.
  DiskCache(std::string folder, std::uint64_t max_bytes);
  /// As MESHFUSE_CACHE_DIR and MESHFUSE_CACHE_MB say.
  static DiskCache from_environment();

  /// A key is any text of any length: everything that the value depends on.
  std::optional<std::string> load(std::string_view key) const;
  /// Evicts the least recently used entries when the folder outgrows its bound.
  void store(std::string_view key, std::string_view value) const;

 private:
  bool is_private() const;
  std::string path_of(std::string_view key) const;
  /// Returns the bytes that are left.
  std::uint64_t evict() const;

  std::string folder_;
  std::uint64_t max_bytes_;
};

}  // namespace meshfuse
